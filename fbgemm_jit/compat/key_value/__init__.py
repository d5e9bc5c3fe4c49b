"""FBGEMM's key-value modules, as adapters over keyed tables and tables in files."""
