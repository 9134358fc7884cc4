"""No Node process or thread that a command leads to opens a connection that was not allowed."""

import shutil
import subprocess

import pytest
from helpers import ROOT, job

import flowsim

CONNECT = "require('node:net').connect(process.argv.at(-1), '127.0.0.1').on('error', () => {});"
STARTS = {
    "shell": "exec(`node dial.js ${port}`)",
    "no environment": "exec(`${process.execPath} dial.js ${port}`, { env: {} })",
    "other options": "exec(`NODE_OPTIONS=--no-warnings node dial.js ${port}`)",
    "blocking": "execFileSync(process.execPath, ['dial.js', port], { env: {} })",
    "thread": "new Worker('./dial.js', { argv: [port], env: {}, execArgv: [] })",
    "thread with a shared environment": "new Worker('./dial.js', { argv: [port], env: SHARE_ENV })",
}


def launcher(project, code):
    (project.folder / "tools/node_modules/serve").mkdir(parents=True)
    return "node " + project.write("tools/node_modules/serve/cli.js", code, bullmq=False)


@pytest.mark.parametrize("start", STARTS)
def test_a_child_is_guarded_however_it_is_started(project, listener, start):
    project.write("dial.js", CONNECT, bullmq=False)
    code = f"""
        const {{ exec, execFileSync }} = require('node:child_process');
        const {{ Worker, SHARE_ENV }} = require('node:worker_threads');
        const port = '{listener.port}';
        {STARTS[start]};
    """
    with pytest.raises(flowsim.InputError, match=f"started .* --allow 127.0.0.1:{listener.port}"):
        project.run(code, bullmq=False)
    assert listener.received() is None


@pytest.mark.parametrize("by", ["the command", "exec", "execSync"])
def test_a_node_whose_environment_a_shell_has_cleared_is_stopped(project, listener, by):
    late = f"setTimeout(() => new Queue('q', {{ connection: {listener.options} }}), 1000);"
    command = f"env -i {shutil.which('node')} {project.write('late.js', late)}"
    if by != "the command":
        code = f"require('node:child_process').{by}('{command}', () => {{}});"
        command = project.write("app.js", code, bullmq=False)
    with pytest.raises(flowsim.InputError, match=r"late\.js` without flowsim's NODE_OPTIONS"):
        flowsim.run({}, node=command, progress=False)
    assert listener.received() is None


def test_a_command_that_sets_node_options_still_joins(project, listener):
    code = f"new Queue('q', {{ connection: {listener.options} }}).add('a', {{}});"
    command = f"NODE_OPTIONS=--no-warnings node {project.write('app.js', code)}"
    assert list(flowsim.run({}, node=command, progress=False).jobs.name) == ["a"]
    assert listener.received() is None


def test_a_launcher_that_needs_the_network_says_so(project, listener):
    command = f"{launcher(project, CONNECT)} {listener.port}"
    with pytest.raises(flowsim.InputError, match=r"cli\.js, which needs the network"):
        flowsim.run({}, node=command, progress=False)
    assert listener.received() is None


@pytest.mark.parametrize("load", ["require('BUNDLE')", "import('BUNDLE')"])
def test_a_bundle_that_a_launcher_loads_joins_the_run(project, listener, load):
    code = f"""
        const {{ Worker }} = require('bullmq5');
        const sleep = () => new Promise((done) => setTimeout(done, 604800000));
        new Worker('q', sleep, {{ connection: {listener.options} }});
    """
    project.write("source.js", code, bullmq=False)
    esbuild = [ROOT / "node_modules/.bin/esbuild", "--bundle", "--minify", "--platform=node"]
    subprocess.run([*esbuild, "source.js", "--outfile=bundle.js", "--log-level=error"], check=True)
    command = launcher(project, load.replace("BUNDLE", str(project.folder / "bundle.js")))
    result = flowsim.run({"flows": [job("a")]}, node=command, allow=["localhost"], progress=False)
    assert (result.outcome, result.end_time // 1000) == ("completed", 604_800)
    assert listener.received() is None


MOCKS = {
    "nock": """
        Promise.withResolvers ??= (parts = {}) => ({  // which Node 20 lacks
          promise: new Promise((resolve, reject) => Object.assign(parts, { resolve, reject })),
          ...parts,
        });
        require('nock').default('https://pay.invalid').persist().get('/').reply(200, 'paid');
        """,
    "msw": """
        const { http, HttpResponse } = require('msw');
        const handler = http.get('https://pay.invalid/', () => HttpResponse.text('paid'));
        require('msw/node').setupServer(handler).listen({ onUnhandledRequest: 'bypass' });
        """,
}


@pytest.mark.parametrize("mock", MOCKS)
def test_a_mock_is_not_network_use_and_what_it_lets_through_is(project, listener, mock):
    code = f"""
        {MOCKS[mock]}
        const get = (url) => new Promise((done, fail) => {{
          require(url.split(':')[0]).get(url, (reply) => done(reply.toArray())).on('error', fail);
        }});
        require('node:http').createServer((_, reply) => reply.end('own')).listen(3000);
        new Worker('q', async () => {{
          for (const url of ['https://pay.invalid/', 'http://127.0.0.1:3000/']) {{
            say(await (await fetch(url)).text(), String(await get(url)));
          }}
          await sleep(60000);
          await get('http://127.0.0.1:{listener.port}/');
        }}, {{ connection }});
    """
    with pytest.raises(flowsim.InputError, match=f"--allow 127.0.0.1:{listener.port}"):
        project.run(code, {"flows": [job("a")]})
    assert project.said() == [["paid", "paid"], ["own", "own"]]
    assert listener.received() is None
