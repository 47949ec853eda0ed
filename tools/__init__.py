"""What only developers use: QEMU guests, counted rows and the manual's figures. Not installed."""
