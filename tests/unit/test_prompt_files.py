"""An operator's own prompts, in the forms that people save them in."""

import json

import pytest

from servedeck.backends.measure.prompt_files import read_prompts, user_message
from servedeck.backends.measure.workload import WorkloadOptions, make_workload
from servedeck.profiles.errors import InputError

HI = user_message("Hi, café")
BYE = user_message("Bye")
SYSTEM = {"role": "system", "content": "Be brief"}
ANSWER = {"role": "assistant", "content": "Hello"}
ROWS = [{"prompt": "Hi, café"}, {"messages": [BYE]}]


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_prompts(tmp_path / name)

    return write_and_read


def json_lines(*rows, indent=None):
    return "".join(json.dumps(row, indent=indent) + "\n" for row in rows)


def sharegpt(*turns):
    return {"conversations": [{"from": speaker, "value": text} for speaker, text in turns]}


@pytest.mark.parametrize("has_own_suffix", [True, False])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.text", "\n Hi, café \n\nBye"),
        ("p.jsonl", json_lines(*ROWS)),
        ("p.jsonl", json_lines(*ROWS, indent=2)),
        ("p.jsonl", json_lines(*({"custom_id": "a", "body": row} for row in ROWS))),
        ("p.json", json.dumps(ROWS)),
        ("p.json", json.dumps(ROWS, indent=2)),
        ("p.json", json.dumps(["Hi, café", "Bye"], indent=2)),
        ("p.json", json.dumps([sharegpt(("human", "Hi, café"), ("gpt", "Hello")), sharegpt(("human", "Bye"))])),
        ("p.csv", 'id,prompt\n1,"Hi, café"\n2,Bye\n'),
        ("p.csv", 'ID, Prompt \n1, "Hi, café" \n,\n2, Bye\n'),
        ("p.csv", ',text\n0,"Hi, café"\n1,Bye\n'),
        ("p.csv", "prompt;topic;\nHi, café;a;\nBye;b;\n"),
        ("p.csv", "prompt\nHi, café\nBye\n"),
        ("p.csv", 'prompt\n"Hi, café"\nprompt\nBye\n'),
        ("p.csv", 'Support prompts, March\n\nid,prompt\n1,"Hi, café"\n2,Bye\n'),
        ("p.csv", "Prompt;\nprompt;max_tokens\nHi, café;\nBye;\n"),
        ("p.tsv", "topic\tquestion\na\tHi, café\nb\tBye\n"),
    ],
)
def test_each_format_gives_the_same_prompts(read, name, text, has_own_suffix):
    prompts = read(name if has_own_suffix else "p.txt", text)
    assert [(prompt.messages, prompt.fields) for prompt in prompts] == [((HI,), {}), ((BYE,), {})]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_quoted_cell_keeps_its_lines_and_quotes(read, encoding):
    prompts = read("p.csv", 'prompt,id\r\n"Café\r\n\r\n""two""",1\r\nA 5" nail,2\r\n', encoding)
    assert [prompt.messages[0]["content"] for prompt in prompts] == ['Café\n\n"two"', 'A 5" nail']


@pytest.mark.parametrize(
    "first",
    [
        "Summarise this text, please",
        "text",
        "Question",
        "Hello, text",
        "input, output, system",
        "text,image,audio",
        "Make a table of name, id, text",
        "[INST] Hi [/INST]",
        "[1, 2, 3]",
        '["b", "a"] is to be sorted',
        '{"name": "x"} as YAML?',
        "{name} is a placeholder",
        '"To be, or not',
        "# A heading",
    ],
)
def test_text_is_not_mistaken_for_csv_or_json(read, first):
    assert [prompt.messages for prompt in read("p.txt", f"{first}\nHi, café\n")] == [(user_message(first),), (HI,)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.jsonl", json_lines({"prompt": "Bye", "max_tokens": 64, "temperature": 0.7, "system": "Be brief"})),
        ("p.jsonl", json_lines({"body": {"messages": [SYSTEM, BYE], "max_completion_tokens": 64, "temperature": 0.7}})),
        ("p.csv", "prompt,max_tokens,temperature,system\nBye,64.0,0.7,Be brief\n"),
        ("p.csv", "Prompt;Max tokens;Temperature;System prompt\nBye;64;0,7;Be brief\n"),
    ],
)
def test_a_rows_settings_are_used(read, name, text):
    [prompt] = read(name, text)
    assert prompt.messages == (SYSTEM, BYE)
    assert prompt.fields == {"max_tokens": 64, "temperature": 0.7}


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"messages": [SYSTEM], "prompt": "Bye"}, (SYSTEM, BYE)),
        ({"messages": [HI, ANSWER], "prompt": "Bye"}, (HI, ANSWER, BYE)),
        ({"messages": [BYE], "prompt": "Bye"}, (BYE,)),
        ({"messages": [BYE], "text": "<|user|>Bye"}, (BYE,)),
        ({"instruction": "Add", "input": "1 2"}, (user_message("Add\n\n1 2"),)),
        (sharegpt(("human", "Hi, café"), ("gpt", "Hello"), ("human", "Bye"), ("gpt", "Bye")), (HI, ANSWER, BYE)),
        ({**sharegpt(("human", "Hi, café"), ("gpt", "Hello")), "prompt": "Bye"}, (HI, ANSWER, BYE)),
    ],
)
def test_the_messages_of_a_row(read, row, messages):
    assert read("p.jsonl", json_lines(row))[0].messages == messages


def test_a_sharegpt_conversation_with_no_user_is_skipped(read):
    rows = [sharegpt(), sharegpt(("gpt", "Hello")), sharegpt(("human", "Bye"))]
    assert [prompt.messages for prompt in read("p.json", json.dumps(rows))] == [(BYE,)]


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("p.csv", 'id,prompt\n1,Hi\n2,"Open\n3,Bye\n', ":3: a cell opens with a quote"),
        ("p.csv", 'id,prompt\n1,"Open\n2,"Bye"\n3,Hi\n', ":2: a cell opens with a quote"),
        ("p.tsv", 'prompt\tid\n"Hi" in French\t1\n', ":2: a cell opens with a quote"),
        ("p.csv", 'id,prompt,input\n1,"a\nb",\n2,,c\n', ":4: the prompt cell is empty"),
        ("p.csv", "id,prompt\n1,Hi, café\n", ":2: more cells"),
        ("p.csv", "prompt,\nHi, café\n", ":2: more cells"),
        ("p.csv", "prompt,prompt\nHi,Bye\n", ":1: two columns are named prompt"),
        ("p.csv", "```\nprompt\nHi\n```\n", ":4: not a row"),
        ("p.csv", "1,question,Why?\n2,task,Sing\n", " has no column named prompt"),
        ("p.csv", "id,prompt\n", " has no prompts"),
        ("p.csv", "prompt;max_tokens\nHi;1.000\n", ":2: max_tokens is '1.000', which can be read two ways"),
        ("p.csv", "prompt,max_tokens\nHi,0\n", ":2: max_tokens is '0'"),
        ("p.csv", "prompt,temperature\nHi,N/A\n", ":2: temperature is 'N/A'"),
        ("p.txt", '{"prompt": "Hi"}\n{"prompt": \n', ":2: not JSON"),
        ("p.txt", '{"prompt": "Hi\n', ":1: not JSON"),
        ("p.txt", '```json\n{"prompt": "Hi"}\n```\n', ":1: not JSON"),
        ("p.txt", "{“prompt”: “Hi”}\n", ":1: not JSON"),
        ("p.txt", " \n", " has no prompts"),
        ("p.jsonl", '{"prompt": "Hi"}\n{"prompt": " "}\n', ":2: no prompt in it"),
        ("p.jsonl", '{"prompt": "\\ud83d"}', ":1: a \\u escape is half"),
        ("p.jsonl", json_lines({"messages": [HI], "prompt": ["Bye"]}), ":1: `prompt` must be text"),
        ("p.jsonl", json_lines({"messages": [SYSTEM, HI], "system": "Be kind"}), ":1: `system` differs"),
        ("p.jsonl", json_lines({"messages": [{"role": None, "content": "Hi"}]}), ":1: None is not a role"),
        ("p.json", json.dumps([sharegpt(("humna", "Hi"))]), ": item 1: 'humna' is not a role"),
    ],
)
def test_an_unclear_file_is_refused_with_its_line_and_cause(read, name, text, problem):
    with pytest.raises(InputError) as raised:
        read(name, text)
    assert name + problem in raised.value.problem


def test_a_long_file_is_sampled_the_same_way_each_time(tmp_path):
    path = tmp_path / "p.txt"
    path.write_text("".join(f"Prompt {number}\n" for number in range(1000)))
    workload = make_workload(WorkloadOptions(prompts=str(path)))
    sample = workload.prompts_for(16)
    assert sample == workload.prompts_for(16) == make_workload(WorkloadOptions(prompts=str(path))).prompts_for(16)
    numbers = {int(prompt.messages[0]["content"].split()[1]) for prompt in sample}
    assert len(numbers) == 16
    assert max(numbers) > 500
    assert workload.summary().prompts_available == 1000


@pytest.mark.parametrize(("max_tokens", "fields"), [(None, {"max_tokens": 64, "top_p": 0.9}), (8, {"top_p": 0.9})])
def test_an_explicit_length_overrides_the_rows_own(tmp_path, max_tokens, fields):
    path = tmp_path / "p.csv"
    path.write_text("prompt,max_tokens,top_p\nHi,64,0.9\n")
    workload = make_workload(WorkloadOptions(prompts=str(path), max_tokens=max_tokens))
    assert workload.prompts[0].fields == fields
    assert workload.max_tokens == (max_tokens or 256)


def test_each_turn_of_the_agents_preset_counts_as_a_request():
    workload = make_workload(WorkloadOptions("agents"))
    assert sum(workload.requests_at(level) for level in workload.concurrency) == 846
