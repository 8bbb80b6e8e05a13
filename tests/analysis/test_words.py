import pytest

from minillm.analysis.words import distinctive_words, find_phrase, recall, words

# A name, and a sentence in which no space sets it apart.
UNSPACED = {
    "Thai": ("เชียงใหม่", "เขาอยู่ที่เชียงใหม่มานาน"),
    "Thai, one character": ("งู", "เขากลัวงูมาก"),
    "Lao": ("ວຽງຈັນ", "ລາວຢູ່ວຽງຈັນດົນແລ້ວ"),
    "Khmer": ("ភ្នំពេញ", "គាត់រស់នៅភ្នំពេញយូរហើយ"),
    "Burmese": ("ရန်ကုန်", "သူသည်ရန်ကုန်တွင်နေသည်"),
    "Tibetan": ("ལྷ་ས", "ཁོང་ལྷ་སར་བཞུགས།"),
    "Javanese": ("ꦗꦮ", "ꦧꦱꦗꦮꦲꦶꦏꦸ"),
    "Han": ("北京", "他住在北京很久了"),
    "kana": ("コーヒー", "あついコーヒーをのむ"),
    "Hangul": ("서울", "그는 서울에 산다"),
    "Yi": ("ꆈꌠ", "ꉢꆈꌠꉬ"),
    "Latin in Thai": ("Paris", "เขาอยู่ที่Parisมานาน"),
    "digits in Han": ("1879", "生于1879年"),
}


@pytest.mark.parametrize(("name", "sentence"), UNSPACED.values(), ids=UNSPACED)
def test_a_name_is_found_where_no_space_sets_it_apart(name, sentence):
    assert find_phrase(name, sentence) == [sentence.index(name)]
    assert recall(words(name), sentence) == 100
    assert recall(words(name), sentence.replace(name, " ")) <= 50


def test_the_same_thai_letters_in_other_words_are_no_recall():
    wanted = distinctive_words("มะม่วงสามลูก", "รหัสของประตูคืออะไร")
    assert recall(wanted, "รหัสคือมะม่วงสามลูก") == 100
    assert recall(wanted, "วันนี้ลมแรงมากและฝนตกสองวัน ไม่มีใครลืม") < 25


def test_marks_stay_in_their_words():
    assert words("दिल्ली भारत की राजधानी") == ["दिल्ली", "भारत", "की", "राजधानी"]
    assert words("தமிழ் நாடு") == ["தமிழ்", "நாடு"]
    assert words("Cafe\u0301 STRASSE co\u00adop ＡＢ１") == words("café Straße coop ab1")
    for part, whole in [("भारत", "भारतीय"), ("धानी", "राजधानी"), ("cafe", "cafe\u0301"), ("ป", "ปู"), ("มา", "เมา")]:
        assert not find_phrase(part, whole)


def test_a_phrase_is_whole_words_in_its_own_case_unless_told():
    text = "A hundred red\nhens. Red hens (red)."
    assert find_phrase("red hens", text) == [10]
    assert find_phrase("red hens", text, ignore_case=True) == [10, 20]
    assert find_phrase("(red)", text) == [29]
    assert find_phrase("ha ha", "ha ha ha") == [0, 3]
    assert not find_phrase("ＡＢ", "ＡＢＣ")
