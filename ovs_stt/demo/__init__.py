"""The demo: short scenes on lab hosts, with the real commands printed as they run."""
