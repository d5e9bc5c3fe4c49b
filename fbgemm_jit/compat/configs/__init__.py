"""The enums and settings that FBGEMM's modules take."""
