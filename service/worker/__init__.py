"""Takes jobs from the queue and has them judged, on this machine or on a Ray cluster."""
