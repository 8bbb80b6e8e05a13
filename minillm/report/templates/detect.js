"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const [head, trial, answer, reply] = ["head", "trial", "answer", "reply"].map((id) => document.getElementById(id));

function show() {
  const { pieces, copied, reply: written } = data.trials[trial.selectedIndex];
  const marked = pieces.map((textContent, i) => {
    const tag = copied[head.selectedIndex][i] === "1" ? "mark" : "span";
    return Object.assign(document.createElement(tag), { textContent });
  });
  answer.replaceChildren(...marked);
  reply.textContent = written.trim();
}

for (const name of data.heads) head.add(new Option(name));
for (const each of data.trials) trial.add(new Option(each.label + (each.passed ? "" : " (failed)")));
trial.selectedIndex = data.trials.findLastIndex((each) => each.passed);
head.onchange = trial.onchange = show;
show();
