"""What it means for one call to be right: by its values, by its distribution, or by the problem's checker."""
