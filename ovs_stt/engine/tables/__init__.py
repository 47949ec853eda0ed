"""What Python shares with the eBPF programs: loading them, table layouts, stored records and counters."""
