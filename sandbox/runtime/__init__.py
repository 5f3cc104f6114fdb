"""Set-up that judges and runners share."""
