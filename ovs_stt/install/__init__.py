"""What `install` and `uninstall` do to a host: files for systemd, and the services behind them."""
