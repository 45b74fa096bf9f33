"""What every part needs: settings, endpoints, keys, sizes and waits."""
