"""The public face of a run: it joins the hosts, the clock and the record."""
