"""A study of a whole model, in the order of its data: profile, search, race, package. It knows no HTTP or SQL."""
