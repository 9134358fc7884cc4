"""Explains failed children that have no failure policy, with the code that explains a run."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from flowsim.client.codec import lengthen, to_json
from flowsim.live.events import FAILED_BY_A_CHILD
from flowsim.live.reader import JobReader, LiveJob
from flowsim.record.format import FINISHED, JobRow, Record
from flowsim.results.history import History
from flowsim.results.stored_reasons import with_inferred_failures
from flowsim.results.why.causes import find_causes
from flowsim.results.why.findings import Findings
from flowsim.results.why.versions import first_release

_UNKNOWN = "unknown"


def explain_failures(
    reader: JobReader, children: Sequence[LiveJob], parent_of: Mapping[LiveJob, LiveJob]
) -> Iterator[tuple[list[LiveJob], str, str]]:
    """Yields each group of children that failed alike, with its message and its remedy."""
    by_version = defaultdict(list)
    for child in children:
        by_version[_version(child)].append(child)
    for version, group in by_version.items():
        links = {child: parent_of[child] for child in group} | _origins(reader, group)
        jobs = list(dict.fromkeys([*(parent_of[child] for child in group), *links]))
        record = _record(jobs, links, {parent_of[child] for child in group}, version)
        findings = Findings(History(with_inferred_failures(record)))
        find_causes(findings)
        for finding in findings.causes_first():
            blamed = [jobs[index] for index in finding.jobs if isinstance(index, int)]
            yield blamed, finding.message, finding.remedy + _about_versions(version)


def _version(job: LiveJob) -> str:
    """The version of BullMQ that ran a job, as a Record writes it. Remedies depend on it."""
    if "attemptsMade" in job.fields and "atm" not in job.fields:
        return "bullmq 4.0 (npm)"  # only 4 writes that field, and 4.0 has the fewest options
    library, _, number = job.queue.seen.meta.get("version", "").partition(":")
    return f"bullmq {number} (npm)" if library == "bullmq" else _UNKNOWN


def _about_versions(version: str) -> str:
    if version != _UNKNOWN:
        return ""
    newer = "continueParentOnFailure", "ignoreDependencyOnFailure"
    needs = (f"{policy} needs {first_release(policy)}" for policy in newer)
    return f" Redis does not show your version of BullMQ. In Node, {' and '.join(needs)}."


def _origins(reader: JobReader, failed: Sequence[LiveJob]) -> dict[LiveJob, LiveJob]:
    """Follows "child failed" errors down from these jobs. Maps each child to its parent."""
    parent_of: dict[LiveJob, LiveJob] = {}
    while failed:
        below = {}
        for job in failed:
            if named := FAILED_BY_A_CHILD.fullmatch(job.fields.get("failedReason", "")):
                below[reader.job(named[1])] = job
        reader.read(job for job in below if not job.fields)
        failed = [job for job in below if job.state == "failed" and job not in parent_of]
        parent_of.update((job, below[job]) for job in failed)
    return parent_of


def _record(
    jobs: Sequence[LiveJob], links: Mapping[LiveJob, LiveJob], waiting: set[LiveJob], version: str
) -> Record:
    """A record of these jobs alone. It has no history, since Redis keeps none."""
    index = {job: at for at, job in enumerate(jobs)}
    parents = [index[links[job]] if job in links else None for job in jobs]
    pending: dict[int, list[int]] = {index[job]: [] for job in jobs if job in waiting}
    for at, parent in enumerate(parents):
        if parent in pending:
            pending[parent].append(at)
    rows = list(map(job_row, jobs, parents))
    for at in pending:
        rows[at] = rows[at]._replace(state="waiting-children")  # even if its hash is gone
    return Record(
        seed=0,
        scripts=version,
        outcome="stuck",
        stop_reason=None,
        endless=False,
        end_time=0,
        jobs=rows,
        pending=pending,
        transitions=[],
        workers=[],
        holds=[],
        events=[],
        calls=[],
        errors=[],
        faults=[],
        drops=[],
        blocks=[],
        delays=[],
        removals=[],
        orphans_keys={},
        socket_timeouts={},
    )


def job_row(job: LiveJob, parent: int | None = None) -> JobRow:
    return JobRow(
        id=job.id,
        name=job.fields.get("name", job.id),
        queue=job.queue.name,
        prefix=job.queue.prefix,
        parent=parent,
        state=job.state,
        attempts_made=job.attempts_made,
        failed_reason=job.fields.get("failedReason"),
        return_json=None,
        last_finish=job.state if job.state in FINISHED else None,
        policy=job.policy,
        deferred_failure=job.fields.get("defa"),
        options=to_json(lengthen(job.json("opts"))),
    )
