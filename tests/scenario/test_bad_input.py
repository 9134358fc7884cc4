import json

import pytest
from helpers import ROOT, job, run_json

import flowsim

FLOW = "flows:\n  - {name: a, queueName: q, opts: {jobId: a}}\n"


def nested_counts(levels):
    return (
        "flows: ["
        + "{name: a, queueName: q, count: 100, children: [" * levels
        + "]}" * levels
        + "]"
    )


def alias_bomb(wrap):
    lines = [f"  - &n0 {wrap('')}"]
    lines += [f"  - &n{n} {wrap(', '.join([f'*n{n - 1}'] * 10))}" for n in range(1, 30)]
    return "\n".join(lines)


YAML_CASES = {
    "misspelt": (
        "flows:\n  - name: a\n    queueName: q\n    children:\n      - name: b\n"
        "        queueName: q\n        opts: {failParentOnFaliure: true}\n",
        "line 7: flows[0].children[0].opts.failParentOnFaliure",
        "Did you mean 'failParentOnFailure'?",
    ),
    "misspelt and required": ("flows: [{name: a, queue: q}]", "Did you mean 'queueName'?"),
    "misspelt in a union": (
        "flows: [{name: a, queueName: q, opts: {backoff: {type: fixed, dealy: 1}}}]",
        "opts.backoff.dealy",
        "'delay'?",
    ),
    "missing": ("flows: [{name: a}]", "flows[0].queueName", "required"),
    "wrong type": (FLOW + "workers: [{queueName: q, count: two}]", "got 'two'", "whole number"),
    "yes is not true": ("flows: [{name: a, queueName: q, opts: {lifo: yes}}]", "true or false"),
    "bad time": (FLOW + "behaviors: [{duration: 2 secs}]", "'2 secs'", "250ms, 2s"),
    "negative time": (FLOW + "until: -1", "got -1"),
    "distribution": (FLOW + "behaviors: [{duration: {distribution: normall}}]", "'normal'?"),
    "backoff": (
        "flows: [{name: a, queueName: q, opts: {backoff: {type: exponental}}}]",
        "'exponential'?",
    ),
    "beside opts": ("flows: [{name: a, queueName: q, attempts: 2}]", "under 'opts'"),
    "inside opts": ("flows: [{name: a, queueName: q, opts: {count: 2}}]", "one level up"),
    "swapped letters": ("flows: [{name: a, queueName: q, opts: {lfio: true}}]", "'lifo'?"),
    "snake case": ("flows: [{name: a, queueName: q, opts: {job_id: x}}]", "'jobId'?"),
    "stored name": ("flows: [{name: a, queueName: q, opts: {fpof: true}}]", "'failParentOnF"),
    "no space": ("flows: [{name: a, queueName: q, opts: {attempts:3}}]", "'attempts'?"),
    "worker's option": (FLOW + "workers: [{queueName: q, opts: {concurency: 2}}]", "'concurrency"),
    "units out of order": (FLOW + "until: 30m1h", "largest first"),
    "bare flow": ("{name: a, queueName: q}", "under `flows`"),
    "bare flows": ("- {name: a, queueName: q}", "under `flows`"),
    "not modelled": ("flows: [{name: a, queueName: q, opts: {repeat: {}}}]", "does not model"),
    "refused id": ("flows: [{name: a, queueName: q, opts: {jobId: 'a:b'}}]", "cannot contain :"),
    "reserved id": ("flows: [{name: a, queueName: q, opts: {jobId: wait}}]", "another jobId"),
    "unknown job": (FLOW + "actions: [{job: b, call: retry}]", "never adds a job 'b'"),
    "unknown copy": (
        "flows: [{name: n, queueName: q, count: 2, opts: {jobId: a}}]\n"
        "actions: [{job: a-3, call: retry}]",
        "never adds a job 'a-3'",
    ),
    "unknown queue": (FLOW + "actions: [{queue: r, call: pause}]", "queue 'r'"),
    "unknown worker": (FLOW + "actions: [{worker: w, call: crash}]", "name 'w'"),
    "unknown call": (FLOW + "actions: [{job: a, call: retyr}]", "actions[0].call", "'retry'?"),
    "private call": (FLOW + "behaviors: [{calls: [__init__]}]", "no call '__init__'"),
    "bad argument": (FLOW + "actions: [{queue: q, call: clean, args: [0, 0, faild]}]", "args[2]"),
    "too few arguments": (FLOW + "actions: [{job: a, call: changeDelay}]", "changeDelay(delay)"),
    "no target": (FLOW + "actions: [{call: pause}]", "needs a target"),
    "unknown trigger": (
        FLOW + "actions: [{when: {job: 'x*', becomes: active}, job: a, call: remove}]",
        "when.job",
    ),
    "unknown in expect": (FLOW + "expect: {jobs: {b: completed}}", "expect.jobs.b"),
    "queue in another case": (FLOW + "workers: [{queueName: 'Q '}]", "'Q ' and 'q' are two queues"),
    "misspelt match": (
        "flows: [{name: load-refunds, queueName: q}]\nbehaviors: [{match: {name: load-refund}}]",
        "behaviors[0].match.name",
        "'load-refunds'",
    ),
    "duplicate key": (FLOW + "seed: 1\nseed: 2\n", "line 4", "'seed' is given twice"),
    "empty": ("# nothing\n", "empty"),
    "no flows": ("seed: 1\n", "Add a flow"),
    "not a mapping": ("- a\n", "mapping"),
    "broken": ("flows: [\n", "not valid YAML"),
    "tab": ("flows:\n\t- a\n", "line 2", "tab"),
    "code": ("flows: !!python/object/apply:os.getcwd []", "plain data"),
    "two documents": (FLOW + "---\n" + FLOW, "several YAML documents"),
    "cycle": ("flows:\n  - &a {name: a, queueName: q, children: [*a]}", "must be a tree"),
    "nested counts": (nested_counts(5), "the limit is 5,000,000"),
    "aliased jobs": (
        "flows:\n" + alias_bomb(lambda inner: f"{{name: a, queueName: q, children: [{inner}]}}"),
        "aliases",
    ),
    "aliased data": ("description:\n" + alias_bomb(lambda inner: f"[{inner}]"), "aliases"),
    "too many workers": (FLOW + "workers: [{queueName: q, count: 9999999}]", "100000"),
}
JSON_CASES = {
    "broken": ('{"flows": [\n{"name" "a"}]}', "line 2, column 9"),
    "duplicate key": ('{"seed": 1, "seed": 2}', "'seed' is given twice"),
    "misspelt": ('{\n"flows": [],\n"worker": []}', "line 3", "'workers'?"),
    "too deep": ("[" * 1_000_000, "nests over"),
}


def refusal(path):
    with pytest.raises(flowsim.InputError) as caught:
        flowsim.run(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("ending", "name"), [*(("yaml", n) for n in YAML_CASES), *(("json", n) for n in JSON_CASES)]
)
def test_one_clear_message(tmp_path, ending, name):
    text, *fragments = (YAML_CASES if ending == "yaml" else JSON_CASES)[name]
    path = tmp_path / f"s.{ending}"
    path.write_text(text)
    message = refusal(path)
    assert [fragment for fragment in fragments if fragment not in message] == [], message


def test_files_that_cannot_be_read(tmp_path):
    assert "No such file" in refusal(tmp_path / "missing.yaml")
    (tmp_path / "wide.yaml").write_text(FLOW, encoding="utf-16")
    assert "Save the file as UTF-8" in refusal(tmp_path / "wide.yaml")


def test_a_cycle_in_python_data(sim):
    parent = job("parent", job("child"))
    parent["children"][0]["children"].append(parent)
    with pytest.raises(flowsim.InputError, match=r"flow\.children\[0\]\.children\[0\]: .*ancestor"):
        sim.add_flow(parent)


def test_shared_python_data_cannot_hide_a_huge_tree(sim):
    node = {"name": "x", "queueName": "q"}
    for _ in range(50):
        node = {**node, "children": [node, node]}
    with pytest.raises(flowsim.InputError, match="limit"):
        sim.add_flow(node)


def test_files_as_people_save_them(tmp_path):
    scenario = {"flows": [job("销售报告 // not a comment, ]")], "workers": [{"queueName": "q"}]}
    as_json = json.dumps(scenario, indent="\t", ensure_ascii=False)
    commented = "// a note\n" + as_json.replace("\t]\n}", "\t], /* last */\n}")
    (tmp_path / "s.json").write_text(commented, encoding="utf-8-sig", newline="\r\n")
    assert run_json(tmp_path / "s.json") == run_json(scenario)
    report = ROOT / "scenarios" / "report.flow.yaml"
    (tmp_path / "s.yml").write_text(report.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert run_json(tmp_path / "s.yml") == run_json(report)


def test_yaml_scalars_anchors_and_merges(tmp_path):
    (tmp_path / "s.yaml").write_text(
        "flows:\n  - &base {name: no, queueName: q}\n  - {<<: *base, name: 2024-01-01}\n"
        "workers: [{queueName: q}]\nactions:\n"
        "behaviors: [{returns: [1:30, 007, 1e3, 10_000, ~, 'true']}]\n"
    )
    jobs = run_json(tmp_path / "s.yaml")["jobs"]
    assert [row["name"] for row in jobs] == ["no", "2024-01-01"]
    assert jobs[0]["returnValue"] == ["1:30", "007", 1000, 10_000, None, "true"]


def test_json_as_deep_as_node_can_add(tmp_path):
    flow = '{"name": "x", "queueName": "q", "children": [' * 5000 + "]}" * 5000
    (tmp_path / "s.json").write_text(f'{{"flows": [{flow}], "workers": [{{"queueName": "q"}}]}}')
    assert flowsim.run(tmp_path / "s.json").jobs.depth.max() == 4999


def test_all_mistakes_are_named_in_the_order_of_the_file(tmp_path):
    (tmp_path / "s.yaml").write_text(
        "flows:\n"
        "  - name: a\n"
        "    queueName: q\n"
        "    opts: {atempts: 2, delay: soon}\n"
        "    children:\n"
        "      - {name: b, queue: q}\n"
        "workers: [{queueName: q, count: two}]\n"
        "actions: [{job: b, call: retyr}]\n"
    )
    with pytest.raises(flowsim.InputError) as caught:
        flowsim.run(tmp_path / "s.yaml")
    assert [line.split(": ")[1:3] for line in str(caught.value).splitlines()] == [
        ["line 4", "flows[0].opts.delay"],
        ["line 4", "flows[0].opts.atempts"],
        ["line 6", "flows[0].children[0].queue"],
        ["line 7", "workers[0].count"],
        ["line 8", "actions[0].call"],
    ]


def test_a_mistake_in_every_job_is_named_twenty_times():
    with pytest.raises(flowsim.InputError) as caught:
        flowsim.run({"flows": [{"name": "a", "queue": "q"} for _ in range(10_000)]})
    assert len(str(caught.value).splitlines()) == 20
