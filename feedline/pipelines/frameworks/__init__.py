"""What particular training frameworks need, or do behind their users' backs."""
