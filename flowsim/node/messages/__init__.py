"""Every message between Python and Node, defined once.

On the channel a message is the JSON `[name, fields]`, where the name is that of its class here.
`js/messages.d.ts` is generated from these classes, so tsc checks the JavaScript against them. After
a change, run `python tests/node/declarations.py`.

Times are virtual milliseconds since the start of the run. Bytes are held in strings as Latin-1.
"""
