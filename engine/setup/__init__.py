"""Start-up, which runs one way: from the config to a plan, to parts, to a trainer."""
