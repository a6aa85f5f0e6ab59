# ruff: noqa: RUF001
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import pytest

from hp_sampling import number_match
from hp_sampling.scoring.maths import algebra

# The references are model-written.
LATEX = Path(__file__).with_name("latex_references.txt").read_text().splitlines()
WORDINGS = [
    "{}",
    "After 3 steps, that is $\\boxed{{{}}}$, as step 2 shows.",
    "We tried 7 first. The answer is ${}$.",
    "2 + 2 = 4\n#### {}",
    "<answer>{}</answer>",
    "Step 1 leaves 6. So we get \\({}\\).",
]


def score(answer, reference):
    return number_match([answer], [reference])[0]


def with_one_number_changed(text):
    for number in re.finditer(r"\d+", text):
        yield f"{text[: number.end() - 1]}{(int(number[0][-1]) + 1) % 10}{text[number.end() :]}"


@pytest.mark.parametrize("every", [12, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", ["{}", "Of the 12, we keep $\\boxed{{{}}}$ in 2 ways."])
def test_latex_equals_itself_in_any_wording_and_not_with_a_number_changed(form, every):
    assert len(LATEX) > 100
    wrong = [
        (wording.format(answer), latex)
        for latex in LATEX[::every]
        for answer in (latex, *with_one_number_changed(latex))
        for wording in WORDINGS
        if score(wording.format(answer), form.format(latex)) != (answer == latex)
    ]
    assert not wrong


RIGHT = [
    # Marks
    ("It takes \\boxed{12} trips with 3 vans.", "12"),
    ("\\boxed{11}. No, I dropped one, so \\boxed{12}", "12"),
    ("#### 12\nTwo checks, and 0 faults.", "Add 5 and 7.\n#### 12"),
    ("#### 1. Add them\n5 + 7 = 12\n#### 2. Conclude\nThere are 12.", "12"),
    ("\\boxed{12}\n#### Notes", "12"),
    ("<answer>\n12\n</answer> of 30", "<answer>12</answer>"),
    ("<answer>The 3 vans make 12 trips.</answer>", "12"),
    ("The answer is 12 trips for 3 vans.", "So $\\boxed{12}$ of the 30."),
    ("**Final answer:** 12 (after 2 tries)", "12"),
    ("The answer is 12. That is 3 more than before.", "12"),
    ("The answer is 3 vans * 4 = 12", "12"),
    ("The answer is 11, I first thought. \\boxed{12}", "12"),
    ('{"answer": 12, "steps": 3}', "12"),
    ("答案是12，共3辆车。", "12"),
    ("Put it in \\boxed{}: 12", "12"),
    ("\\boxed{\\textbf{12}}", "12"),
    ("\\boxed{x = 12}", "12"),
    ("12", "x = 12"),
    # Without a mark
    ("5 boxes cost $1,200.00.", "3 * 400\n#### 1200"),
    ("In 2020, 18 people came.", "18"),
    ("It rose from 5 to 18.", "18"),
    ("It is 18, not 17.", "18"),
    ("It's 18!", "18"),
    ("She makes **$18** a day.", "18"),
    ("4 + 5 = 9\n9 * 2 = 18", "18"),
    ("9 x 2 = $<<9*2=18>>18", "18"),
    ("Total:\n- 18", "18"),
    ("| eggs | 18 |", "18"),
    ("an 18-year-old", "18"),
    ("the 18th", "18"),
    ("18 (9 * 2)", "18"),
    ("so...5", "5"),
    ("120 minutes, or 2 hours", "2"),
    ("3/4, or 75%", "0.75"),
    ("18", "Nine eggs at $2 each make $18."),
    ("18", "There are 18 jars."),
    ("18", "9 * 2 = 18"),
    ("Answer: 8/2 = 4 pens in May.\n8 + 4 = 12 pens in all.", "12"),
    ("The answer is 17. Wait, that is wrong. She has 18 pens.", "18"),
    ("Step 1: \\boxed{9}.\n\n\\boxed{18}", "18"),
    ("It takes 3 rolls in all (2 blue + 1 white).", "3"),
    ("After 3 steps we get (1, 2)", "(1, 2)"),
    ("She earns **$18** a day by selling 9 eggs.", "18"),
    ("Die Antwort ist 18, weil sie 9 Eier verkauft.", "18"),
    ("Of the 4, one is green. Answer: B", "Plants need 2 things.\nThe answer is B."),
    ("B", "<answer>B</answer>"),
    # Spellings
    *((answer, "18") for answer in ("Tiene 18 años.", "Son 18 días.", "R$ 18", "18GB", "Quedan 18 y no más")),
    *((answer, "-5") for answer in ("\u20115", "The answer is - 5", "negative 5", "答案是负5")),
    ("\\boxed{2,1}", "1,2"),
    ("\\boxed{2, 3}", "x = 2, y = 3"),
    ("結果は-3です", "-3"),
    ("−€4", "-4"),
    ("－１２", "-12"),
    ("about .5", "1/2"),
    ("1½", "1.5"),
    ("2 3/4 cups", "2.75"),
    ("7,5", "7.5"),
    ("0,125", "1/8"),
    ("1.234,5", "1234.5"),
    ("12\u202f345", "12 345"),
    ("1,00,000", "1e5"),
    ("3{,}5", "3.5"),
    ("1.5 million", "1,500,000"),
    ("3万", "30000"),
    ("2.5 × 10⁻³", "0.0025"),
    ("0.\\overline{6}", "2/3"),
    ("0.3", "0.30000000000000004"),
    ("09:05", "9:05 am"),
    ("40%", "0.4"),
    ("40 percent", "40"),
    ("40", "40\\%"),
    ("24 cm³", "24"),
    ("24 cubic centimetres", "24 cm^3"),
    ("9.8 m/s^2", "9.8"),
    ("3 kg m^2", "3"),
    ("60 miles per hour", "60 mph"),
    ("25 °C", "25"),
    ("5m", "5"),
    ("3 hours and 20 minutes", "3 h 20 min"),
    ("\\frac{1}{3} \\approx 0.33", "1/3"),
    ("\\frac{1}{3} \\approx 0.33", "0.33"),
    # Algebra
    ("\\sqrt{50}", "5\\sqrt{2}"),
    ("5√2", "5*sqrt(2)"),
    ("\\frac{1}{\\sqrt{2}}", "\\frac{\\sqrt2}{2}"),
    ("pi/2", "0.5\\pi"),
    ("1024", "2^{10}"),
    ("\\boxed{5!}", "120"),
    ("(0.5, 3)", "\\left(\\frac12,3\\right)"),
    ("\\{3, 1\\}", "\\{1,3\\}"),
    ("x = 3 or x = 1", "1, 3"),
    ("\\boxed{3} and \\boxed{1}", "1,3"),
    ("1+\\sqrt{2}, 1-\\sqrt{2}", "1 \\pm \\sqrt{2}"),
    ("(x+1)^2", "x^2+2x+1"),
    ("2x - y = -3", "y = 2x + 3"),
    ("3 < x", "x > 3"),
    ("x \\le 4", "(-\\infty, 4]"),
    ("4i + 3", "3+4i"),
    ("The answer is (C).", "\\boxed{C}"),
]
WRONG = [
    # Hedges and lists
    *((answer, "18") for answer in ("17 or 18", "18 or 17", "The answer is 18 or 19.", "17, maybe 18")),
    *((answer, "18") for answer in ("16 17 18", "16,17,18", "16, 17, 18 apples", "16\n17\n18", "17-18")),
    *((answer, "18") for answer in ("17 dollars or 18 dollars", "between 17 and 18", "17或18", "17/18")),
    *(
        (answer, "18")
        for answer in ("\\boxed{17} or \\boxed{18}", "\\boxed{17}\\boxed{18}", "\\boxed{17, 18}")
    ),
    *((answer, "18") for answer in ("\\boxed{18} or 17", "#### 17\n#### 18", "\\boxed{18 \\pm 1}", "x > 18")),
    *((answer, "18") for answer in ("<answer>17</answer><answer>18</answer>", "It is not 18.", "18 (or 19)")),
    ("\\boxed{17 \\text{ if odd, else } 18}", "18"),
    ("A or B", "\\boxed{B}"),
    # No answer
    *(
        (answer, "18")
        for answer in ("", " \n", "none", "<think>It is \\boxed{18}", "18? \\boxed{18", "9 * 2")
    ),
    ("<answer>unknown</answer> 18", "18"),
    ("\\boxed{17}, though 18 is close", "18"),
    ("The answer is A.", "Plants need light.\nThe answer is B."),
    ("**17** or 18", "18"),
    ("\\boxed{3, 2}", "x = 2, y = 3"),
    # A part of the reference
    ("4\\pi", "4\\pi R^2"),
    ("1/2", "\\frac{1}{2} mv^2"),
    *(
        ("2", reference)
        for reference in ("1/2", "-2", "3^2", "2x", "x^2", "\\sqrt{2}", "2\\pi", "7,2", "(1, 2)")
    ),
    *(
        ("2", reference)
        for reference in ("1 or 2", "5 m^2", "5 m²", "2 million", "1.0.2", "x < 2", "width + 2")
    ),
    ("20", "3 hours 20 minutes"),
    ("20 hours 3 minutes", "3 hours 20 minutes"),
    ("April 5, 2021", "March 5, 2021"),
    ("2018", "2024-01-05"),
    ("10:30", "9:30"),
    ("9:30 pm", "9:30 a.m."),
    ("5,2", "2,5"),
    ("(6, 1)", "(1, 6)"),
    ("[1, 6)", "[1, 6]"),
    ("1200", "(1,200)"),
    ("y = 5", "x = 5"),
    ("1", "x^2 + y^2 = 1"),
    ("5 g", "5 kg"),
    # Math-Verify's leniencies
    ("0.333333", "1/3"),
    ("3.141593", "\\pi"),
    ("0", "10^{-40}"),
    ("0.5%", "0.5"),
    ("0.4%", "40%"),
    ("(9\\%, 1)", "(9, 1)"),
    ("2a", "2ah"),
    ("x^2 + 1 = 0", "x^2 + 2 = 0"),
]


@pytest.mark.parametrize(("answer", "reference"), RIGHT)
def test_a_right_answer_scores_1(answer, reference):
    assert score(answer, reference) == 1


@pytest.mark.parametrize(("answer", "reference"), WRONG)
def test_a_wrong_answer_scores_0(answer, reference):
    assert score(answer, reference) == 0


@pytest.mark.parametrize(
    "reference",
    ["seven", "", "3 + 4 is odd.\n#### yes", "Take 2 of the 5 pills with water, and then rest for a while."],
)
def test_a_reference_without_a_final_number_is_not_judged(reference):
    assert score(reference, reference) is None


def test_ordinary_numbers_are_compared_as_fractions_are_and_without_algebra(monkeypatch):
    monkeypatch.setattr(algebra, "_process_of", None)
    draw = random.Random(0)

    def spelled(value):
        sign, top, bottom = "-" * (value < 0), abs(value.numerator), value.denominator
        forms = [f"{top}/{bottom}", f"\\dfrac{{{2 * top}}}{{{2 * bottom}}}", f"{top / bottom:,.3f}"]
        return sign + draw.choice([*forms, f"{top * 1000 // bottom}e-3"])

    for _ in range(300):
        first = Fraction(draw.randint(-(10**7), 10**7), draw.choice([1, 2, 5, 8]))
        second = draw.choice([first, first, -first, first + Fraction(1, 8), first * 10])
        assert score(draw.choice(WORDINGS).format(spelled(first)), spelled(second)) == (first == second)


def test_a_computation_without_end_is_stopped_on_any_thread_and_without_signals(monkeypatch):
    handler = signal.getsignal(signal.SIGALRM)
    monkeypatch.setattr(algebra, "SECONDS", 2)
    algebra._process_of(algebra.os.getpid()).stop()
    answers = ["\\boxed{9^{9^{9^{9}}}}", "9^9^9^9", "\\boxed{(99999^{99999})^{99999}}", "\\sqrt{49}"]
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(score, answers, ["7"] * 4)) == [0, 0, 0, 1]
    assert signal.getsignal(signal.SIGALRM) is handler
    algebra._process_of(algebra.os.getpid()).stop()


@pytest.mark.slow
@pytest.mark.parametrize(
    "piece",
    ["\\boxed{", "\\boxed{1}", "####", "#### a\n", "<answer>", "1,", "11,", "1 ", "(", "9", "\\sqrt(", "1="],
)
def test_a_long_answer_that_repeats_itself_scores_0(piece):
    assert score(piece * (60_000 // len(piece)), "7") == 0
