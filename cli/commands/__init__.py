"""The declaration of each command. These import nothing slow, so that `--help` is quick."""
