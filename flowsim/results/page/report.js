// Users' text only ever goes into text nodes.
const data = JSON.parse(document.getElementById('data').textContent);
const byId = (id) => document.getElementById(id);

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function historyTable(job) {
  const line = (tag, cells) => make('tr', {}, ...cells.map((cell) => make(tag, {}, cell ?? '')));
  const heading = line('th', ['time', 'state', 'worker', 'attempt', 'reason']);
  return make('table', {}, heading, ...job.history.map((cells) => line('td', cells)));
}

function showHistory(row) {
  const parts = row.jobs.map((job, index) =>
    make('details', { open: index === 0 }, make('summary', {}, job.title), historyTable(job)),
  );
  if (row.size > row.jobs.length) {
    parts.push(make('p', { className: 'quiet' }, `${row.jobs.length} of ${row.size} jobs are listed.`));
  }
  byId('history').className = '';
  byId('history').replaceChildren(...parts);
  for (const other of data.rows) other.button.setAttribute('aria-pressed', other === row);
}

function showTime(step) {
  const [time, label] = data.times[step];
  const { left, width, top, height } = data.gantt;
  byId('time').textContent = label;
  Object.assign(byId('cursor').style, {
    left: `${100 * (left + width * time)}%`,
    top: `${100 * top}%`,
    height: `${100 * height}%`,
  });
  for (const row of data.rows) {
    const [, counts] = row.counts.findLast(([from]) => from <= step);
    const present = Object.entries(counts);
    row.box.replaceChildren(
      ...present.map(([state, count]) =>
        make('span', { style: `width:${(100 * count) / row.size}%;background:${data.colours[state]}` }),
      ),
    );
    const words = present.map(([state, count]) => (row.size > 1 ? `${count.toLocaleString('en')} ${state}` : state));
    row.state.textContent = words.join(', ') || 'not added yet';
  }
}

for (const row of data.rows) {
  row.box = make('span', { className: 'box' });
  row.state = make('span', { className: 'state' });
  const policy = make('span', { className: 'quiet' }, row.policy ? ` ${row.policy}` : '');
  const properties = { onclick: () => showHistory(row), style: `padding-left:${Math.min(row.depth, 12) * 1.3 + 0.3}rem` };
  row.button = make('button', properties, row.box, make('b', {}, row.label), ': ', row.state, policy);
  byId('tree').append(row.button);
}
data.gantt.rows.forEach((index, number) => {
  byId(`row-${number}`).onclick = () => {
    showHistory(data.rows[index]);
    data.rows[index].button.scrollIntoView({ block: 'nearest' });
  };
});
const last = data.times.length - 1;
Object.assign(byId('slider'), { max: last, value: last, oninput: (event) => showTime(event.target.value) });
showTime(last);
