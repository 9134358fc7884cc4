"""Node applications with real databases, which the tests start on loopback ports."""

import pytest
from helpers import job

# Each gives `query(text)` on a pool of POOL connections, `transaction(work)` and `close()`.
CLIENTS = {
    "pg": """
        const pool = new (require('pg').Pool)({ ...db, user: 'postgres', max: POOL });
        const query = async (text) => [await pool.query(text)].flat().at(-1).rows;
        async function transaction(work) {
          const client = await pool.connect();
          try {
            await client.query('begin');
            await work((text) => client.query(text));
            await client.query('commit');
          } finally {
            client.release();
          }
        }
        const close = () => pool.end();
        """,
    "postgres": """
        const options = { ...db, user: 'postgres', max: POOL, onnotice() {} };
        const sql = require('postgres').default(options);
        const query = async (text) => [...(await sql.unsafe(text))];
        const transaction = (work) => sql.begin((own) => work((text) => own.unsafe(text)));
        const close = () => sql.end();
        """,
    "mysql2": """
        const options = { ...db, user: 'root', database: 'test', connectionLimit: POOL };
        const pool = require('mysql2/promise').createPool(options);
        const query = async (text) => (await pool.query(text))[0];
        async function transaction(work) {
          const client = await pool.getConnection();
          try {
            await client.beginTransaction();
            await work((text) => client.execute(text));
            await client.commit();
          } finally {
            client.release();
          }
        }
        const close = () => pool.end();
        """,
}


@pytest.fixture
def database(project, request):
    def run(client, code, scenario=None, *, tls=False, pool=5):
        port = request.getfixturevalue("mysql_port" if client == "mysql2" else "postgres_port")
        ssl = "ssl: { rejectUnauthorized: false }" if tls else ""
        head = f"const db = {{ host: '127.0.0.1', port: {port}, {ssl} }}, POOL = {pool};"
        return project.run(head + CLIENTS[client] + code, scenario, allow=["127.0.0.1"])

    return run


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize("client", CLIENTS)
def test_the_clock_waits_for_the_very_end_of_each_reply(project, database, client, tls):
    if client == "mysql2":
        slow = "select repeat('x', 20000), sleep(0.03) from seq_1_to_3"
        notice = "do sleep(0.03)"
    else:
        slow = "select repeat('x', 20000), pg_sleep(0.03) from generate_series(1, 3)"
        notice = "do $$ begin raise notice 'working'; perform pg_sleep(0.03); end $$"
    code = f"""
        new Worker('q', async () => {{
          const timeout = sleep(30000, 'timed out');
          const work = async () => {{
            await query("{notice}");
            await query('select nonsense').catch(() => {{}});
            await transaction((own) => own('select 1'));
            return (await query("{slow}")).length;
          }};
          say(await Promise.race([work(), timeout]));
          await sleep(86400000);
          await close();
        }}, {{ connection }});
    """
    result = database(client, code, {"flows": [job("a")]}, tls=tls)
    assert project.said() == [[3]]
    assert result.outcome == "completed"


@pytest.mark.parametrize("client", CLIENTS)
def test_a_job_waits_for_a_lock_that_a_sleeping_job_holds(project, database, client):
    code = f"""
        query('create table locked_{client} as select 0 as n').then(() => {{
          new Worker('q', (job) => transaction(async (own) => {{
            await own('update locked_{client} set n = n + 1');
            say('locked');
            await sleep(100);
            say('leaving');
          }}), {{ connection, concurrency: 3 }});
        }});
    """
    result = database(client, code, {"flows": [job("a"), job("b"), job("c")]})
    assert project.said() == [["locked"], ["leaving"]] * 3
    assert result.outcome == "completed"
    assert "slowed to real time by a call to 127.0.0.1" in str(result)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_crashed_attempt_is_rolled_back_and_frees_its_connection(project, database, client):
    code = f"""
        query('create table crashed_{client} as select 0 as n').then(() => {{
          new Worker('q', async (job) => {{
            try {{
              await transaction(async (own) => {{
                await own('update crashed_{client} set n = n + 1');
                await sleep(10000);
              }});
            }} finally {{
              say(job.attemptsStarted, (await query('select n from crashed_{client}'))[0].n);
            }}
          }}, {{ connection }});
        }});
    """
    crash = {"at": "5s", "job": "a", "call": "crashAttempt"}
    scenario = {"flows": [job("a")], "actions": [crash]}
    result = database(client, code, scenario, tls=True, pool=1)
    assert project.said() == [[2, 1]]
    assert (result.outcome, result.record.failed_exits) == ("completed", [])


def test_a_notification_reaches_another_process_before_time_is_skipped(project, postgres_port):
    db = f"{{ host: '127.0.0.1', port: {postgres_port}, user: 'postgres' }}"
    listener = f"""
        const sql = require('postgres').default({db});
        sql.listen('orders', (order) => say(order, performance.now()));
    """
    notifier = f"""
        const pool = new (require('pg').Pool)({db});
        (async () => {{
          for (let order = 1; order <= 20; order++) {{
            await sleep(3600000);
            await pool.query(`notify orders, '${{order}}'`);
          }}
        }})();
    """
    project.write("listener.js", listener)
    result = project.run(notifier, beside=["listener.js"], allow=["localhost"])
    assert project.said() == [[str(order), order * 3_600_000] for order in range(1, 21)]
    assert result.record.failed_exits == []


def test_a_cursor_that_is_read_slowly_does_not_hold_the_clock(project, database):
    code = """
        (async () => {
          for await (const rows of sql`select generate_series(1, 6)`.cursor(2)) {
            say(rows.length);
            await sleep(86400000);
          }
          await close();
        })();
    """
    result = database("postgres", code)
    assert (project.said(), result.record.slowed_by) == ([[2]] * 3, [])


def test_mongodb(project, mongodb_port):
    code = f"""
        const client = new (require('mongodb').MongoClient)('mongodb://127.0.0.1:{mongodb_port}');
        const orders = client.db('shop').collection('orders');
        new Worker('q', async () => {{
          const order = () => ({{ text: 'x'.repeat(9000) }});
          await orders.insertMany(Array.from({{ length: 300 }}, order));
          await sleep(600000);
          const slow = {{ $where: 'if (this.text) sleep(0.2); return true' }};
          say((await Promise.race([orders.find(slow).toArray(), sleep(30000, [])])).length);
          await client.close();
        }}, {{ connection }});
    """
    result = project.run(code, {"flows": [job("a")]}, allow=[f"127.0.0.1:{mongodb_port}"])
    assert (project.said(), result.outcome) == ([[300]], "completed")
