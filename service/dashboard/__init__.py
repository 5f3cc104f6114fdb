"""The dashboard: pages rendered on the server, kept up to date by one small script."""
