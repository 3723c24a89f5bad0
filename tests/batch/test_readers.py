"""A file as people save it gives the clean file's rows, or a message that names the cause."""

import csv
import io
import json
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from impasto.batch.readers import read_records
from impasto.batch.rows import Defaults, build_row
from impasto.errors import ConfigError, RequestError

CLEAN = 'id,prompt,num_inference_steps,guidance_scale\na,"a café, at night",20,7.5\nb,a dog,,\n'
ROWS = [
    dict(id="a", prompt="a café, at night", num_inference_steps="20", guidance_scale="7.5"),
    dict(id="b", prompt="a dog"),
]
TABS = "id\tprompt\tsteps\tguidance_scale\r\na\ta café, at night\t20\t7.5\r\nb\ta dog\t\t\r\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def read(content, name="rows.csv", **options):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_records(folder / name, **options))

    return read


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.rstrip(), {}),
        ("id;prompt;steps;guidance_scale\na;a café, at night;20,0;7,5\nb;a dog;;\n", {}),
        ("\ufeffsep=:\nid:prompt:steps:guidance_scale\na:a café, at night:20:7.5\nb:a dog\n", {}),
        (',,\n ID , Prompt,Steps,Guidance Scale,,\n\n a , "a café, at night",20.0,"7,5",,\n,,,\nb,a dog\n,,\n', {}),
        (TABS, dict(name="rows.txt")),
        (TABS.encode("utf-16"), dict(name="rows.txt", encoding="utf-16")),
        (CLEAN.encode("cp1252"), dict(encoding="cp1252")),
        ('id,Notes,prompt,steps,guidance_scale\na,#N/A,"a café, at night",20,7.5\nb,x,a dog', dict(ignored=["notes"])),
        ("\ufeff" + "\r\n\r\n".join(json.dumps(row | {"seed": None}) for row in ROWS), dict(name="rows.jsonl")),
        ("\n".join(map(json.dumps, ROWS)), dict(name="rows.txt")),
    ],
)
def test_a_saved_file_gives_the_clean_files_rows(read, content, options):
    assert [(record.fields, record.problem) for record in read(content, **options)] == [(row, None) for row in ROWS]


def workbook():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (workbook(), {}, "a workbook"),
        (TABS.encode("utf-16"), dict(name="rows.txt"), "--encoding utf-16"),
        (TABS.encode("utf-16-be"), {}, "--encoding utf-16"),
        (CLEAN, dict(encoding="utf-16"), "is not utf-16 text"),
        ("\nSpring campaign\n" + CLEAN, {}, "line 2 must be the header.*remove any title"),
        ("prompt,steps,num_inference_steps\na,1,2", {}, "two columns for 'num_inference_steps'"),
        (json.dumps(ROWS, indent=1), dict(name="rows.json"), "each line must be one object"),
    ],
)
def test_a_fault_of_the_whole_file_is_named(read, content, options, message):
    with pytest.raises(ConfigError, match=message):
        read(content, **options)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"a cat,1.23E+18", "a spreadsheet has rounded it"),
        (b'a cat,"1,000"', "no separators"),
        (b"a cat,1.000", "no separators"),
        (b'a cat,1,"1,500"', "may be 1.500 or 1500"),
        (b"#NAME?,1", "a spreadsheet left"),
        (b"a cat,1,2,on a mat", "column 4 has no heading"),
        (b'"a cat,1', "a quote is never closed"),
        (b'"a" cat,1', "text follows the closing one"),
        (b"caf\xe9,1", "--encoding cp1252"),
        (b"a\0cat,1", "NUL"),
        (b"Prompt,Seed,Strength", "repeats the header"),
        pytest.param(b"a" * 200_000, "a cell has over", id="long"),
    ],
)
@pytest.mark.parametrize("last", [b"last", b'"last"'])
def test_a_bad_row_is_named_by_its_line_and_hides_no_other(read, row, message, last):
    first, bad, after = read(b'prompt,seed,strength\r\n"two\r\nlines",1\r\n\r\n' + row + b"\r\n" + last + b",2\r\n")
    assert (first.line, first.fields, first.problem) == (2, dict(prompt="two\nlines", seed="1"), None)
    assert bad.line == 5
    assert message in bad.problem
    assert (after.line, after.fields, after.problem) == (6, dict(prompt="last", seed="2"), None)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a', "not valid JSON"),
        ('"a cat"', "must be an object"),
        ('{"prompt": "a", "prompt": "b"}', "'prompt' is given twice"),
        ('{"prompt": "a", "steps": 1, "num_inference_steps": 2}', "given twice"),
        pytest.param('{"a":' * 100_000, "recursion", id="deep"),
    ],
)
def test_a_bad_json_line_hides_no_other(read, line, message):
    records = read(f'{{"prompt": "a"}}\n{line}\n{{"prompt": "b"}}', "rows.jsonl")
    assert [(record.line, record.problem is None) for record in records] == [(1, True), (2, False), (3, True)]
    assert message in records[1].problem


@pytest.mark.parametrize("cell", ['"a sign, "hi"\nin red,\nat night"', '"a sign\nwith "hi",\nat night"'])
def test_the_rest_of_a_broken_cell_is_no_row_of_its_own(read, cell):
    bad, after = read(f"prompt,seed\n{cell},7\na dog,8\n")
    assert (bad.line, bad.problem.endswith("run to line 4")) == (2, True)
    assert (after.line, after.fields) == (5, dict(prompt="a dog", seed="8"))


def test_two_stray_quotes_that_join_rows_get_a_warning(read, caplog):
    assert len(read('id,prompt\na,"a cat\nb,a dog\nc,a record of 12"\nd,"a cow\nat night"\n')) == 2
    assert caplog.messages == ["Lines 2 to 4 are one row, by their quotes, though each looks like a row"]


@pytest.mark.parametrize(
    ("content", "message"),
    [("My prompts\nid\tprompt\na\ta cat\n", "remove any title"), ('[\n"a cat"\n]\n', "begins a JSON document")],
)
def test_a_titled_table_or_a_json_list_is_not_taken_for_bare_prompts(read, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content, name="rows.txt")


def test_an_adapters_scale_may_have_a_decimal_comma(tmp_path):
    row = build_row(2, "a", dict(prompt="a cat", lora="ink:0,5"), Defaults(), tmp_path)
    assert row.settings["lora"] == dict(path="ink", scale=0.5)


def test_bare_prompts_and_a_single_column_keep_their_punctuation(read):
    prompts = ["a cat, sitting; calm", '# 1 "fan"', '{"scene": "a dog"}', "a\u2028b"]
    for content, name in [("\n\n".join(prompts), "rows.txt"), ("\n".join(["Prompt", *prompts]), "rows.csv")]:
        assert [record.fields for record in read(content, name)] == [{"prompt": prompt} for prompt in prompts]


def test_a_stray_nul_in_the_first_prompt_is_not_taken_for_utf_16(read):
    assert [record.problem for record in read("a red\0cat\na dog", "rows.txt")] == ["it holds a NUL character", None]


def test_lists_are_not_taken_for_decimals_and_inputs_may_repeat(read):
    (record,) = read('prompt;frame_indices;image;image;sigmas\n1,5;0,8;[v2] a.png;"[""b.png""]";[1, 0.5]')
    assert record.fields == dict(prompt="1,5", frame_indices="0,8", image=["[v2] a.png", "b.png"], sigmas=[1, 0.5])


@given(
    st.lists(st.text(st.sampled_from("ab,;\t|\"' \n=é猫"), min_size=1).map(str.strip).filter(bool), max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
)
def test_whatever_a_csv_writer_saves_comes_back_with_its_line(read, prompts, delimiter, ending):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, lineterminator=ending)
    writer.writerow(["seed", "prompt"])
    expected = []
    for seed, prompt in enumerate(prompts):
        expected.append((file.getvalue().count("\n") + 1, dict(seed=str(seed), prompt=prompt)))
        writer.writerow([seed, prompt])
    assert [(record.line, record.fields) for record in read(file.getvalue())] == expected


@given(
    st.binary(max_size=60), st.sampled_from([b"", b"prompt,seed\n", b'{"prompt":']), st.sampled_from(["csv", "jsonl"])
)
def test_any_bytes_give_rows_or_a_message(read, noise, start, form):
    try:
        lines = [record.line for record in read(start + noise, form=form)]
    except ConfigError as error:
        assert "rows.csv" in str(error)
    else:
        assert lines == sorted(set(lines))


def test_a_row_beats_the_flags_in_any_spelling(tmp_path):
    flags = dict(width=64, height=32, num_frames=9, num_inference_steps=4, negative_prompt="blur")
    defaults = Defaults(flags, {"image": ["flag.png"], "mask": ["mask.png"]}, seed=5, count=2)
    fields = dict(prompt="a", size="auto", seconds=2, image="in/a.png", lora="ink:0.5", extra_params={"sigmas": [1]})
    row = build_row(1, "a", fields, defaults, tmp_path)
    assert row.settings == dict(negative_prompt="blur", seconds=2, sigmas=[1], lora=dict(path="ink", scale=0.5))
    assert row.inputs == {"image": [str(tmp_path / "in/a.png")], "mask": ["mask.png"]}
    assert (row.seed, row.count) == (5, 2)
    assert build_row(1, "a", dict(prompt="a", seed=0), defaults, tmp_path).seed == 0


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(prompt=" "), "no prompt"),
        (dict(prompt=3), "prompt must be text"),
        (dict(seed=1.23e18), "digits are lost"),
        (dict(seed=True), "seed must be a whole number"),
        (dict(n=10**9), "n must be from 1"),
        (dict(size="64x64", width=32), "given twice"),
        (dict(mask=["a", "b"]), "one mask"),
        (dict(image=3), "must be a file's path"),
    ],
)
def test_a_field_that_cannot_apply_is_refused_by_name(fields, message, tmp_path):
    with pytest.raises(RequestError, match=message):
        build_row(1, "a", dict(prompt="a") | fields, Defaults(), tmp_path)
