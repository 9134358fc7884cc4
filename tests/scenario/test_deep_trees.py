from IPython.core.formatters import DisplayFormatter

import flowsim


def test_a_deep_chain_can_be_shown_in_a_notebook_and_still_runs():
    chain = flowsim.trees.chain(1000)
    shown, _ = DisplayFormatter().format({"flows": [{**chain, "count": 1}]})
    assert "<999 more levels>" in shown["text/plain"]
    assert "<999 more levels>" in repr(chain)
    result = flowsim.run({"flows": [chain], "workers": [{"queueName": "work"}]})
    assert [job.state for job in result.record.jobs] == ["completed"] * 1000
