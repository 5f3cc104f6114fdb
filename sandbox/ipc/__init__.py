"""What passes between the worker, judges and runners."""
