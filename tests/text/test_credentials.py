import base64
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from context_proxy.text.credentials import masked, masked_json

BODY = "Zq7xK2m9Lw4T" * 3
# Each is what stays, what is masked, and what follows.
CREDENTIALS = [
    *((prefix, BODY, "") for prefix in ("ghp_", "github_pat_", "glpat-", "sk-", "sk-proj-", "sk_live_", "hf_", "AIza")),
    ("sk-ant-", f"api03-{BODY}_x-AA", ""),
    ("sk-", "0123456789abcdef" * 2, ""),
    ("xoxb-", f"1234-5678-{BODY}", ""),
    ("AKIA", "Q7XK2M9LW4TZQ7XK", ""),
    ("aws_secret_access_key = ", f"{BODY}/+ab", ""),
    ("eyJ", f"hbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{BODY}", ""),
    ("postgres://ann:", "p@ss:wörd#1", "@db.example/shop"),
    ("redis://:", "1234", "@localhost:6379"),
]
_DATA = base64.b64encode(random.Random(0).randbytes(310)).decode()
LINES = [_DATA[start : start + 64] for start in range(0, len(_DATA), 64)]
BEGIN, END = (f"-----{word} RSA PRIVATE KEY-----" for word in ("BEGIN", "END"))
ORDINARY = [
    "pip install sk-learn-compatible-estimators; task-0123456789abcdef0123456789",
    "sk-ecdsa-sha2-nistp256@openssh.com hf_hub_download_with_retries_and_a_cache npm_config_registry_mirror_url",
    "commit 3f786850e387550fdab836ed7e6dc881de23001b, id 123e4567-e89b-12d3-a456-426614174000",
    "https://example.com:8080/@ann http://a.example:80?to=ann@b.example ssh://git@host:22/x http://[::1]:80/@x",
    "postgres://ann:${DB_PASSWORD}@db postgres://{user}:{password}@db mysql://%s:%s@db amqp://ann:$PASSWORD@mq",
    "访问http://a.example:8080或写信给ann@b.example",
    f'pem = "{BEGIN}\\n" + base64EncodedKeyBody + "\\n{END}"',
    f"It starts with {BEGIN} followed by lines of text.",
    "-----BEGIN PUBLIC KEY-----\n" + "\n".join(LINES),
]


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_code_and_prose_stay(text):
    assert masked(text) == text


@given(st.text(), st.sampled_from(" \n\t=\"'`("), st.sampled_from(CREDENTIALS), st.sampled_from(' \n",'), st.text())
def test_a_credential_goes_wherever_it_stands_and_every_offset_stays(before, opening, credential, closing, after):
    kind, secret, rest = credential
    text = f"{before}{opening}{kind}{secret}{rest}{closing}{after}"
    result = masked(text)
    start = len(before + opening + kind)
    assert set(result[start : start + len(secret)]) <= set("*·")
    assert (len(result), len(result.encode())) == (len(text), len(text.encode()))
    assert masked(result) == result

    arguments = json.dumps({"command": text}, ensure_ascii=False)
    message = json.loads(masked_json(json.dumps({"content": text, "arguments": arguments}).encode()))
    assert (message["content"], len(message["arguments"])) == (result, len(arguments))
    assert json.loads(message["arguments"])["command"][start : start + len(secret)] == result[start:][: len(secret)]


@pytest.mark.parametrize(
    "lines",
    [
        [BEGIN, *LINES, END],
        [BEGIN, "Proc-Type: 4,ENCRYPTED", "DEK-Info: AES-128-CBC,3F786850E387550FDAB836ED7E6DC881", "", *LINES, END],
        [BEGIN, *LINES[:2], LINES[2][:20]],
        [BEGIN, LINES[0][:20]],
        [LINES[2][40:], *LINES[3:], END],
    ],
    ids=["whole", "encrypted", "start", "first line", "end"],
)
@pytest.mark.parametrize("layout", ["{}\n", "{}\r\n", "{} ", "{}\\n", "    12\t{}\n", "+{}\n", '"{}\\n" +\n'])
def test_a_private_key_or_a_part_of_one_goes(lines, layout):
    if len(lines) == 2 and layout.strip("\r\n\\n ") != "{}":
        return  # a few characters are known for a key's only right after its armour
    text = "Here it is:\n" + "".join(map(layout.format, lines)) + "Please load it."
    result = masked(text)
    assert not [start for start in range(len(_DATA) - 6) if _DATA[start : start + 6] in result]
    assert result.startswith("Here it is:") and result.endswith("Please load it.") and len(result) == len(text)
