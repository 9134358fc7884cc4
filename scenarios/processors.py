"""Python processors for the examples.

flowsim run scenarios/report.flow.yaml --processor report-parent=scenarios/processors.py:add_up
"""


async def add_up(job, token):
    values = await job.getChildrenValues()
    await job.log(f"summing {len(values)} sources")
    await job.updateProgress(100)
    return sum(value["count"] for value in values.values())
