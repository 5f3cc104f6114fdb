"""What judges and runners need of torch and of the machine."""
