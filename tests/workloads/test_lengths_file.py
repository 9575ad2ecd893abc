import pytest

from bench.core.errors import InputError
from bench.workloads.lengths import file as lengths_file

LENGTHS = [512, 7, 1024]


@pytest.fixture
def read(tmp_path):
    def from_text(content, column=None, prompt_column=None):
        file = tmp_path / "lengths.csv"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return lengths_file.read_lengths(str(file), column, prompt_column, 1024, 100)

    return from_text


@pytest.mark.parametrize(
    "content",
    [
        "512\n7\n1024",
        "\ufeff512\r\n\r\n 7 \r\n1024\r\n\r\n",
        "512\r7\r1024\r",
        "512.0\n7.00\n1.024e3\n",
        "+512\n007\n1 024\n",
        "length\n512\n7\n1024\n",
        "Lengths of run 7\n\n512\n7\n1024\n",
        "Lengths, run 7\nlength\n512\n7\n1024\n",
        "# exported today\n512\n7\n1024\n",
        "512,,\n,,\n7,,\n1024,,\n",
        "id,length\n1,512\n2,7\n3,1024\n",
        "#,length\n1,512\n2,7\n3,1024\n",
        ",Completion Length\n0,512.0\n1,7.0\n2,1024.0\n",
        "Rollouts;;\n;;\nstep;reward;response_len\n1;0,5;512,0\n1;0,25;7,0\n2;1;1024,0\n",
        "Run,2026,\nstep,reward,tokens\n1,0.5,512\n1,0.2,7\n2,1,1024\n",
        "sep=;\nname;tokens\na;512\nb;7\nc;1024\n",
        "step\tcompletion_tokens\ttotal_tokens\n1\t512\t600\n1\t7\t90\n2\t1024\t1100\n",
        'completion,length\n"a, b; c\nd",512\n42,7\n"",1024\n',
        '"name","length"\n"a","512"\n"b","7"\n"c","1,024.00"\n',
        "length,note\n512\n7,short\n1024\n",
        "length,max_new_tokens,tokens_per_s\n512,1024,9\n7,1024,8\n1024,1024,9\n",
        "512,0\n7,0\n1024,0\n",
        "a,512\nb,7\nc,1024\n",
        "length\n512\n7\nlength\n1024\n",
        '{"length": 512}\n\n{"length": 7.0}\n{"length": "1024", "note": null}\n',
        '\ufeff{"id": 1, "usage": {"output_tokens": 512}}\n{"id": 2, "usage": {"output_tokens": 7}}'
        '\n{"id": 3, "usage": {"output_tokens": 1024.000}}',
        "[512, 7, 1024]",
        '// run 7\n{"length": 512}\n{"length": 7}\n{"length": 1024}\n',
        '"Step","qwen-max-len-8k - response_length","qwen-max-len-8k - response_length__MAX"\n'
        '"1","512","600"\n"2","7","9"\n"3","1024","1024"\n',
        "step,tokens_per_completion\n1,512\n2,7\n3,1024\n",
        "step,reward_len,responseLen\n1,9,512\n2,9,7\n3,9,1024\n",
        "id,size\n1,512\n2,7\n3,1024\n",
        "prompt,completion_size\na,512\nb,7\nc,1024\n",
        "name,count\na,512\nb,7\nc,1024\n",
        "id,length,count\n1,512,2\n2,7,2\n3,1024,2\n",
        "length,count\n0,0\n512,1\n7,1.0\n1024,1\n9999,0\n",
        'completion,length\n"```py\n// a\n# b\n```",512\n"# c\nd",7\ne,1024\n',
        f"completion,length\n{'word ' * 40_000},512\nb,7\nc,1024\n",
        '{"completion_ids": [1], "turn_lengths": [1], "length": 512}\n{"length": 7}\n'
        '{"length": 1024}',
        '{"step": 1, "completion_lengths": [512, 7]}\n{"step": 2, "completion_lengths": [1024]}',
        '{\n  "lengths": [\n    512,\n    7,\n    1024\n  ]\n}',
        '{"columns": ["step", "length"], "data": [[1, 512], [1, 7], [2, 1024]]}',
        "```csv\nid,length\n1,512\n2,7\n3,1024\n```\n",
    ],
    ids=lambda content: content[:60],
)
def test_a_file_reads_the_same_however_it_was_saved(read, content):
    clean = read("512\n7\n1024\n")
    found = read(content)
    assert (found.completions.tolist(), found.prompts, found.digest) == (
        LENGTHS,
        None,
        clean.digest,
    )


def test_prompt_lengths_and_chosen_columns(read):
    table = "prompt_tokens,completion_tokens,retries\n10,512,1\n20,7,2\n"
    assert read(table).prompts.tolist() == [10, 20]
    assert read(table, None, "none").prompts is None
    assert read(table, "Prompt Tokens").completions.tolist() == [10, 20]
    chosen = read("10,512\n20,7\n", "2", "1")
    assert (chosen.prompts.tolist(), chosen.completions.tolist()) == ([10, 20], [512, 7])
    assert read("prompt_id,length\n500,512\n").prompts is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("512\n\n-3\n", ":3: -3 is negative"),
        ("\u22123\n512\n", ":1: \u22123 is negative"),
        ("512\n0\n", ":2: 0 is no tokens"),
        ("length\n512\n1025\n", ":3: 1025 is beyond workload.response_limit=1024"),
        ("512\n1e999\n", ":2: 1e999 is beyond"),
        (
            "1025\n7\n3000\n",
            ":1: 1025 is beyond workload.response_limit=1024; raise that to the longest, 3000",
        ),
        ("prompt_len,length\n101,5\n", ":2: 101 is beyond workload.prompt_limit=100"),
        ("512\n7.5\n", ":2: 7.5 is not a whole number"),
        ("512\n1.024\n", ":2: 1.024 may or may not mean 1024"),
        ('a,512\nb,"1,000"\n', ":2: 1,000 may or may not mean 1000"),
        ("512\n7\n1,024\n", ":3: 1,024 may or may not mean 1024"),
        ("length\n1,024\n1,000\n", ":2: 1,024 may or may not mean 1024"),
        ("512\nNaN\n7\n", ":2: NaN is not a number"),
        ("NaN\n512\n7\n", ":1: NaN is not a number"),
        ("length\nn/a\n512\n7\n", ":2: n/a is not a number"),
        ("512\n#N/A\n7\n", ":2: #N/A is not a number"),
        ("id,length\n1,512\n2,\n", ":3: has no length"),
        ("id,length\n1,512\n2,1,024\n", ":3: has 3 values, and the lines above have 2"),
        ("name,length\na,512\nb,7\nTotal,519\n", ":4: is a summary (Total)"),
        ("1,512\n2,7\n", ":1: cannot tell which column has the lengths; set workload.lengths_col"),
        ("t\n\nold_len,new_len\n1,2\n", ":3: cannot tell which column"),
        ("prompt_tokens\n5\n", ":1: cannot tell which column"),
        ("prompt_tokens,total_tokens\n5,9\n", ":1: cannot tell which column"),
        ("step,reward\n1,1\n", ":1: cannot tell which column"),
        ("step\n1\n2\n", ":1: cannot tell which column"),
        ("step,tokens_per_second\n1,90\n", ":1: cannot tell which column"),
        ("Step,qwen-len-8k - kl\n1,3\n", ":1: cannot tell which column"),
        ("episode,count\n1,512\n", ":1: cannot tell which column"),
        ("text,grade\na,1\nb,2\n", ":1: cannot tell which column"),
        ("question,answer\nsix by seven,42\n", ":1: cannot tell which column"),
        ('{"step": 1, "tokens": [5, 6]}', ":1: cannot tell which column"),
        ('{"312": 5, "298": 2}', ":1: cannot tell which column"),
        (
            "prompt,completion,reward\na,b,1\n",
            ": column completion holds text; to count its tokens, set workload.lengths_tokenizer",
        ),
        (
            "step,length\n1,312.5\n",
            ":2: 312.5 is not a whole number of tokens; column length looks like means",
        ),
        (
            '{"length": 312.125}',
            ":1: 312.1250 is not a whole number of tokens; column length looks",
        ),
        (
            "step,num_tokens,completions/mean_length\n1,96,12\n",
            ":1: completions/mean_length holds means",
        ),
        ("length,proportion\n5,0.25\n", ":2: 0.25 in column proportion is not a count"),
        ("length,count\n5,1e12\n", ": counts more than 16777216 sequences"),
        ("length,count\n5,0\n", ": holds no lengths"),
        ("completion_ids\n[1 2]\n[1 2 ... 9]\n", ":3: [1 2 ... 9] is not a whole list of ids"),
        ('{"completion_ids": []}', ":1: a length of 0 is no tokens"),
        (
            '{"completion_ids": [[5, 0, 0], [5, 6, 7]]}',
            ": column completion_ids looks padded with id 0",
        ),
        ('{"prompt_len": [1, 2], "length": [3, 4, 5]}', ":1: has 2 prompts for 3 completions"),
        ('[\n {"length": 5},\n {"length": -1}\n]', ": row 2: -1 is negative"),
        ('[\n {"length": 5}\n {"length": 6}\n]', ":3: is not one whole JSON value"),
        ("{}", ": holds no lengths"),
        ('{"length": 5}\n{"length": 6\n', ":2: is not one whole JSON value"),
        ('{"length": 5}\n{"other": 6}\n', ":2: has no length"),
        ('{"length": 5}\n{"length": true}\n', ":2: True is not a number"),
        ('{"a":' * 100 + "1" + "}" * 100, ":1: is nested deeper than 32"),
        (",".join(["5"] * 2000), ":1: has more than 1000 columns"),
        ("length\n\n", ": holds no lengths"),
        ("", ": holds no lengths"),
        ("512\n".encode("utf-16"), ": is not UTF-8 text"),
    ],
)
def test_a_bad_file_gets_its_line_and_the_cause(read, content, message):
    with pytest.raises(InputError) as error:
        read(content)
    assert f"lengths.csv{message}" in str(error.value)


def test_an_unknown_column_and_a_huge_file(read, monkeypatch):
    with pytest.raises(InputError, match=r"has no column lenght .* did you mean length"):
        read("id,length\n1,5\n", "lenght")
    monkeypatch.setattr("bench.workloads.lengths.formats.MAX_BYTES", 4)
    with pytest.raises(InputError, match="is over"):
        read("512\n7\n")
