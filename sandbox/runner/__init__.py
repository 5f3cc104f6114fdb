"""The process that holds one candidate or baseline. Nothing that it reports is trusted."""
