"""Accounts for what opening a value copies into its reader."""
