"""What training costs in time, arithmetic and memory."""
