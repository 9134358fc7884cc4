"""Flows of zero-length jobs, with every node written out, as an application would build them."""


def job(*children):
    return {"name": "job", "queueName": "work", "children": list(children)}


def balanced(width, depth):
    return job(*(balanced(width, depth - 1) for _ in range(width if depth else 0)))


def chain(length):
    top = job()
    for _ in range(length - 1):
        top = job(top)
    return top


def scenario(flows, concurrency=100):
    return {
        "flows": flows,
        "workers": [{"queueName": "work", "opts": {"concurrency": concurrency}}],
    }
