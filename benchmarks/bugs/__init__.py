"""Small programs with a planted bug each and a mended twin, for measuring `explore`."""
