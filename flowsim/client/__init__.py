"""BullMQ's client logic, after the Node library: keys, options, script calls and handles."""
