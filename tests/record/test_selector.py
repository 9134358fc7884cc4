"""The indexes against a plain scan with fnmatch."""

from fnmatch import fnmatchcase
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from flowsim.record.selector import References, Selector

texts = st.text("ab[]", max_size=3)
references = st.text("ab*?[]!", max_size=4)
jobs = st.builds(SimpleNamespace, id=texts, name=texts)


def fits(job, reference):
    return any(text == reference or fnmatchcase(text, reference) for text in (job.id, job.name))


@given(st.lists(st.tuples(jobs, references), max_size=12))
def test_id_else_name_else_glob_as_the_list_grows(steps):
    added = []
    selector = Selector(added)
    for job, reference in steps:
        added.append(job)
        assert selector.select(reference) == (
            [job for job in added if job.id == reference]
            or [job for job in added if job.name == reference]
            or [job for job in added if fits(job, reference)]
        )


def test_a_filter_comes_before_the_choice_of_rule_and_names_can_change():
    by_id, by_name = SimpleNamespace(id="x", name="a"), SimpleNamespace(id="1", name="x")
    selector = Selector([by_id, by_name])
    assert selector.select("x", lambda job: job is not by_id) == [by_name]
    by_id.name = "b"
    selector.update(0)
    assert (selector.select("a"), selector.select("b")) == ([], [by_id])


@given(st.lists(references, max_size=12), jobs)
def test_the_references_that_a_job_fits(patterns, job):
    index = References(list)
    for pattern in patterns:
        index[pattern].append(pattern)
    found = [pattern for alike in index.fitting(job.id, job.name) for pattern in alike]
    assert sorted(found) == sorted(each for each in patterns if fits(job, each))
