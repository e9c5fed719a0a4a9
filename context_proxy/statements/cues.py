"""The words by which a sentence shows that it lays something down. Every such wording is in this table.

Each pattern is searched for in one sentence, in lower case and with plain apostrophes. English has the most detail. The
other languages are Spanish, Portuguese, French, Italian, German, Dutch, Polish, Turkish, Indonesian, Vietnamese,
Russian, Arabic, Hindi, Chinese, Japanese and Korean.
"""

import re


def _cue(words: str, unspaced: str = "(?!)") -> re.Pattern[str]:
    """`words` start at a word's edge, and an underscore in them is a space. `unspaced` may stand anywhere."""
    return re.compile(rf"\b(?=\w)(?:{words.replace('_', '[ ]')})|{unspaced.replace('_', '[ ]')}", re.VERBOSE)


# "I", and any adverbs after it, unless it is asked about or supposed.
_ASKED = "".join(f"(?<!{word}_)" for word in ("do", "did", "if", "should", "would", "could", "can", "whether"))
_SOFT = r"(?:(?:\w+ly|really|much|also|just|still|simply|do|very|always|kind_of)_){0,2}"
_I = rf"{_ASKED}(?:i|we)_{_SOFT}"
_I_AM = rf"{_ASKED}(?:i'?m|i_am|we're|we_are)_{_SOFT}"
_NOT = rf"(?:don'?t|do_not|never|won'?t|will_not|no_longer)_{_SOFT}(?:ever_)?"
# Where an order may start.
_ORDER = r"""(?: ^ | (?<=^[-*•]_) | (?<=[,:;.)–—]_) | (?<=_-_)
    | (?: (?<=,_)(?:and|but|so) | ^(?:and|but|so) | (?:and|but)(?=_(?:never|don'?t|do_not)) | also | please | pls
    | you_(?:should|must|will|need_to|have_to|are_to) | you_to
        | (?:can|could|would|will)_you )_ ) (?:please_)?"""
_NO_VERB = r"""(?! (?: been | mind | again | great | good | nice | here | there | an? | the | so | too | happy | glad
    | fun | had
    | thought | seen | heard | knew | was | were | is | has | have | got | felt | gonna | gets | makes | saw | full
    | give_up | in
    | on | up
    | \w+(?<!ne)(?<!emb)(?<!fe)ed | \w{3,}ing | \w{2,}[^\Wsu]s )\b )"""
_TONGUES = """english | french | spanish | german | italian | portuguese | dutch | polish | turkish | russian
    | ukrainian
    | arabic | hebrew | hindi | chinese | mandarin | japanese | korean | swedish | greek | vietnamese | indonesian"""
# In the other languages, an order is a verb of answering with a word for always or never, in either order.
_ANSWER = r"""(?: respond[ae]\w* | contest[ae]\w* | escrib[ae]s? | escrev[ae] | h[aá]bl[ae]\w* | fal[ae] | us[ae]s?
    | utili[sz]\w+
    | inclu[yiea]\w* | r[ée]pond\w* | [ée]cri[sv]\w* | parle[z-]?\w* | rispond\w+ | scrivi\w* | antwort\w* | schreib\w*
    | sprich
    | verwende\w* | benutze\w* | nutze | antwoord\w* | gebruik | schrijf | odpowiadaj | pisz | używaj | jawab\w*
    | gunakan
    | cevap | yanıt\w* | kullan\w* | yaz | trả_lời | отвечай\w* | пиши\w* | используй\w* | говори\w* | أجب | اجب
    | استخدم | تستخدم
    | जवाब | उत्तर )"""
_ALWAYS = """(?: siempre | nunca | jamás | sempre | toujours | jamais | mai | immer | nie(?:mals)? | stets | altijd
    | nooit
    | zawsze | nigdy | selalu | jangan_pernah | her_zaman | daima | asla | luôn | всегда | никогда | دائما | دائمًا
    | دائماً
    | أبدا | أبدًا | हमेशा | कभी )"""

# An order for good.
INSTRUCTION = _cue(
    rf"""from_(?:now|here|this_point)_(?:on|forward) | going_forward | henceforth | ^in_(?:the_)?future,?
    | from_today_on
    | for_(?:the_rest_of|all_(?:future|your)|future_reference) | until_i_say | under_no_circumstances
    | in_(?:all|every|each)_(?:of_)?(?:your_)?(?:future_)?(?:answer|repl|respons|message)
    | {_ORDER} (?: (?:always|never|don'?t_ever|do_not_ever)_{_NO_VERB}\w
    | (?:remember|keep_in_mind)(?::|_that|_to|_this|,?_i\b|,?_my)
        | call_me_(?!back|at|later|when|if) | (?:refer_to|address)_me\b )
    | (?:whenever|(?:every|each|any)_?time|when|if)_i_(?:ask|say|type|paste|send_you|give_you)\b
    | (?:whenever|(?:every|each|any)_?time|^when)_you_(?:answer|reply|write|give|suggest|recommend
        |show|make|use|mention|explain)
    | (?:one|a|new|ground|house|standing|my|important)_rules?(?::|_for|_is)
    | a_partir_de_(?:ahora|agora|hoy|hoje|maintenant) | à_partir_de_maintenant | de_(?:ahora|agora)_e[nm]_(?:ade|di)ante
    | de_ahora_en_adelante | daqui_(?:para|pra|em)_(?:a_)?(?:frente|diante) | désormais | dorénavant
    | d'ora_in_(?:poi|avanti)
    | da_(?:ora|adesso)_in_poi | ab_(?:jetzt|sofort) | von_(?:nun|jetzt)_an | künftig | vanaf_nu | voortaan | od_teraz
    | bundan_sonra | mulai_sekarang | từ_(?:bây_)?giờ | отныне | впредь | с_этого_момента | من_الآن | अब_से
    | ll[aá]mame | me_chame | appelle[z]?-moi | chiamami | nenn[e]?_mich | noem_me | (?:зови|называй)_меня
    | {_ANSWER}\b.{{0,40}}\b{_ALWAYS}(?!\w) | {_ALWAYS}_.{{0,40}}\b{_ANSWER}(?!\w)""",
    r"""从现在[开起] | 從現在[開起] | (?:以后|以後|今后|今後)[，,]?[请請都不]
    | [请請](?:始终|始終|一直|总是|永远|记住|記住) | (?:永远|永遠|绝对|千万)[不别]
    | 始终[用使] | [请請]?叫我 | 今後は | これからは | 今から
    | (?:必ず|常に|いつも|絶対に).{0,30}(?:ください|下さい|て[。！]?$|で[。！]?$) | と呼んで
    | 앞으로 | 이제부터 | 지금부터 | (?:항상|절대).{0,30}(?:줘|세요|마|말)""",
)
# An order that may be meant for the work in hand alone.
LOCAL_INSTRUCTION = _cue(
    rf"""{_ORDER} (?: (?:don'?t|do_not|stop|avoid|no_more|you_(?:must|should|may)_not|you_(?:mustn|shouldn)'t)_
            (?! worry | know | think | have | mention_it | be\b | forget | give_up | get | let | feel | you | really
            | want | like
              | they | we | i\b | see | quit | hesitate | care | understand | need | miss | by\b | for\b )\w
        | (?:answer|reply|respond|write|speak|talk)_(?:to_me_)?(?:only_)?(?:in_)?(?:\w+_)?(?:{_TONGUES})
        | (?:answer|reply|respond)_(?:only|with|in|using|briefly|as)\b
        | keep_(?:(?:your|the|all|every)_){{0,2}}(?:answer|repl|respons|explanation)
        | be_(?:more_)?(?:brief|concise|terse|formal|blunt)
        | only_use | use_only | stick_to
        | use_(?:metric|imperial|british|american|celsius|plain|simple|formal|tabs|spaces)
        | make_sure_(?:to|you|that_you|every|all) | leave_.{{1,40}}_(?:alone|untouched|as_it_is) )
    | you_must_(?:always|never|only|use|not) | (?:^|(?<=^[-*•]_))no_(?:emoji|markdown|bullet|apolog|disclaimer|comments)
    | (?:^|(?<=,_)|por_favor_)n(?:o|ão)_(?:use|incluya|inclua|escriba|escreva|menciones|hagas|faça) | n'utilise
    | non_usare
    | (?:verwende|benutze|nutze)_(?:bitte_)?keine? | gebruik_geen | nie_używaj | jangan_ | đừng_
    | не_(?:используй|пиши|упоминай)
    | ^{_ANSWER}(?:(?:-|_)(?:me|moi|mir|bitte))*_(?:en|em|auf|po|на)_""",
    r"""[请請]?不要 | [请請]勿 | [请請]用.{1,6}[回答] | ないで(?:ください|下さい|[。！]?$) | 語で(?:答え|返[事信答])
    | 지_?마 | 어로_(?:대답|답)""",
)
CONSTRAINT = _cue(
    rf"""(?:i|i'm|i've|my|we|our)\b.{{0,80}}\b(?:allerg|intoleran|c[o]?eliac|diabet|phobi|wheelchair|screen_reader)
    | {_I_AM}(?:an?_)?(?:\w+_)?(?:vegan|vegetarian|pesc[ae]tarian|teetotal|sober
        |colou?r-?_?blind|blind|deaf|dyslexic|gluten-free)
    | {_I_AM}(?:afraid|scared|terrified)_of | {_I_AM}sensitive_to
    | {_I}have_an?_(?:\w+_)?(?:fear_of|sensitivity|\w+phobia)
    | {_I}(?:can'?t|cannot|can_not|must_not|am_unable_to)_(?:eat|drink|have|tolerate|afford
        |wear|use|drive|take|handle|digest)
    | {_I}{_NOT}(?:eat|drink|wear|use|drive|own|consume|buy|watch|play|fly|smoke)
    | {_I}(?:follow|keep|eat|adhere_to|am_on|maintain)_.{{0,40}}(?:diet|kosher|halal|keto|paleo)
    | (?:my|our)_budget_(?:is|of)
    | al[eé]rgi[ca]\w*_(?:a|al|ao|aos|à) | allergique | allergic[oa] | allergisch | uczulon[ya] | alerji[m] | alergi
    | dị_ứng
    | аллерги[яю] | حساسية | एलर्जी
    | (?:soy|sou|suis|sono|bin|ben|jestem|я)_(?:v[eé]g[aeé]|wega|wege|вега|веге|c[eé]l[ií]ac|diab[eé]t)
    | n(?:o|ão)_(?:como|bebo|puedo_comer|posso_comer) | ne_(?:mange|bois)_pas | non_(?:mangio|bevo)
    | (?:esse|trinke)_kein
    | eet_geen | nie_jem | не_(?:ем|пью)\b""",
    r"""过敏 | 過敏 | 我(?:不能?[吃喝]|是素食|吃素) | アレルギー | ベジタリアン | ヴィーガン | 食べられ(?:ない|ません)
    | 알레르기 | 채식주의 | 못_먹""",
)
IDENTITY = _cue(
    rf"""my_(?:name|time_?zone|native_language|job)_is | my_name's | my_pronouns | i_go_by
    | {_I}(?:now_)?(?:live|reside)_(?:in|near|on|at)
    | (?:i|we)(?:'ve|_have)?_(?:just_|recently_)?(?:moved|relocated)_(?:back_)?to
    | {_I_AM}(?:now_)?(?:based|living|located)_in | {_I_AM}from_ | {_I}(?:now_)?work_(?:as|at|for|in)_
    | {_I_AM}\d+_years_old
    | {_I_AM}(?:now_)?an?_(?!bit|little|lot)(?:[\w-]+_){{0,2}}
        (?:\w{{3,}}(?:er|or|ist|ian)|student|nurse|chef|parent|novice|architect|consultant|accountant)\b
    | me_llamo | mi_nombre_es | vivo_(?:en|em|a|in)_ | me_(?:mudé|he_mudado|mudei) | trabajo_(?:como|de|en) | meu_nome_é
    | me_chamo
    | moro_(?:em|n[oa]) | trabalho_(?:como|em) | je_m'appelle | j'habite | je_vis_(?:à|en|au) | j'ai_déménagé
    | je_travaille_(?:comme|chez)
    | mi_chiamo | abito_ | ich_(?:heiße|heisse|wohne|lebe_in|arbeite_(?:als|bei)) | mein_name_ist | umgezogen
    | ik_(?:heet|woon)
    | nazywam_się | mieszkam | benim_adım | yaşıyorum | nama_saya | saya_tinggal | tôi_(?:tên|sống) | меня_зовут
    | я_(?:живу|переехал|работаю)
    | اسمي | أعيش | मेरा_नाम""",
    r"""我(?:叫|住在|搬到|的名字|是一[名位]) | に住んで | と申します | 私の名前 | 引っ越し[たま] | 제_이름은 | 내_이름은
    | 에_살(?:아|고)""",
)
PREFERENCE = _cue(
    rf"""{_I}(?:prefer|dislike|hate|despise|detest|loathe|avoid|refuse|favou?r|prioriti[sz]e|insist|oppose|object|steer_clear)\b
    | (?:i|we)(?:'d|_would)_{_SOFT}(?:rather|prefer) | my_(?:\w+_)?preference
    | my_favou?rite_(?:\w+_){{1,2}}(?:is|are)\b | (?:i|we)_(?:only|exclusively)_{_NO_VERB}\w
    | {_I}have_(?:an?|no)_(?:\w+_){{0,2}}(?:preference|aversion|dislike|distaste|bias|objection|interest)
    | {_I}{_NOT}(?:like|enjoy|want|care_for|believe_in|support|consider|trust|participate|listen)\b
    | {_I}(?:can'?t|cannot)_(?:stand|bear)
    | {_I_AM}(?:not_{_SOFT}(?:interested|an?_(?:\w+_)?fan|into|comfortable|keen|fond|willing)
        |opposed|averse|against|uncomfortable)
    | (?:i|we)_(?:always|never)_{_NO_VERB}\w | {_I}(?:learn|work|study|focus)_(?:best|better)
    | {_I}(?:require|stay_away|struggle_(?:with|to)|feel_(?:uncomfortable|anxious)|get_(?:\w+_?sick|bored|anxious))
    | so_i_need_an?_
    | {_I_AM}(?:not_)?an?_(?:[\w-]+_){{1,2}}(?:learner|person)\b
    | prefiero | prefiro | je_préfère | preferisco | bevorzuge | lieber_ | liever_ | wolę | tercih_ederim | lebih_suka
    | предпочитаю | أفضل_
    | n(?:o_me_gusta|ão_gosto) | odi[oa]_ | odeio | je_(?:n'aime_pas|déteste) | non_mi_piac
    | ich_(?:hasse|mag_(?:kein|\w+_nicht))
    | hou_niet_van | nie_lubię | sevmiyorum | tidak_suka | không_thích | не_люблю | ненавижу | لا_أحب | पसंद_नहीं""",
    r"我(?:更喜[欢歡]|不喜[欢歡]|讨厌|討厭|偏好|最喜[欢歡]) | [がは](?:嫌い|苦手) | の方が好き | 싫어 | 선호",
)
# People say these often, and in passing.
LIKING = _cue(
    rf"""{_I}(?:love|like|enjoy|adore|value)_(?!(?:that|it|this|these|those|how|the|your|you|what|when|them|to_(?:know|see|hear))\b)\w
    | {_I_AM}(?:an?_(?:\w+_)?(?:fan|advocate|believer|supporter)|passionate|committed_to|fond_of)
    | {_I}find_.{{1,80}}\b(?:too|boring|distracting|tedious|stressful|unappealing|annoying|overwhelming|uncomfortable)
    | me_(?:gusta|encanta) | gosto_de | adoro_ | j'(?:aime|adore)_ | mi_piac | ich_(?:mag|liebe) | ik_hou_van | lubię
    | я_люблю""",
    r"我(?:很)?喜[欢歡] | が(?:大)?好き | 좋아(?:해|합)",
)

# It holds for one chat or task, and so is no part of a profile.
FOR_NOW = _cue(
    r"""(?:this|the_current)_(?:whole_|entire_|one_)?(?:chat|session|conversation|thread|task|project|repo\w*|pr|branch|file|story
        |essay|document|draft|email|time|one|trip|exercise|game|quiz)\b
    | for_(?:now|today|the_moment|the_rest_of) | right_now | (?<!from_)today | tonight | just_this_once
    | est[ae]_(?:conversa\w*|chat|sesi[oó]n|tare[af]a?) | nest[ae]_(?:conversa|chat) | por_(?:ahora|enquanto)
    | cette_(?:conversation|session|discussion|tâche) | pour_(?:l'instant|le_moment) | questa_(?:chat|conversazione)
    | diese[mnrs]?_(?:chat|gespräch|unterhaltung|sitzung|aufgabe) | dit_gesprek
    | эт\w+_(?:чат|разговор|диалог|задач)""",
    r"""(?:这[个次]|這[個次]|本次)(?:对话|對話|聊天|任务) | この(?:会話|チャット|タスク) | 今回
    | (?:이|이번)_(?:대화|채팅)""",
)
# From here on, the person may be speaking as somebody else.
ROLE_PLAY = _cue(
    r"""role(?:-|_)?play | (?:stay|remain|stays)_in_character | let'?s_pretend | pretend_(?:that_)?(?:i|you|we|to_be)
    | you_play_
    | imagine_(?:that_)?(?:i'?m|i_am) | i(?:'ll|_will)?_(?:play|be_playing)_(?:as|the_(?:role|part)) | my_character
    | (?:dungeon|game)_master
    | text_adventure | interactive_(?:story|fiction) | juego_de_rol | jeu_de_rôle | rollenspiel | gioco_di_ruolo
    | ролев""",
    r"角色扮演 | ロールプレイ | 역할극",
)
# The rest of the message, or all of it but this paragraph, is a text to be worked on.
ABOUT_A_TEXT = _cue(
    r"""(?:summari[sz]e|translate|proofread|rewrite|rephrase|paraphrase|review|edit|correct|fix|check|analy[sz]e|read|classify|shorten
        |improve|explain|reply_to|respond_to|make_of|think_(?:of|about)|look_at)_(?:\w+_)?(?:this|these|the_(?:following|above|text)|below|my_\w+)
    | (?:here(?:'s|_is|_are)|below_is|this_is|i_(?:got|found|received|copied|pasted))_(?:\w+_){0,3}
        (?:text|page|article|e-?mail|letter|document|message|post|transcript|excerpt|review|note|readme|story|output|log)
    | the_(?:following|above)_(?:text|page|article|e-?mail|letter|document|message) | tl;?dr
    | (?:^|(?<=please_))(?:summari[sz]e|translate|proofread)
    | (?:says|said|wrote|writes|reads|told_me|asked_me)(?::|$) | forwarded_message
    | res[uú]me[mz]?_ | résume | tradu[czi] | riassumi | fasse?_.{0,30}zusammen | übersetze | переведи | перескажи""",
    r"总结 | 總結 | 翻译 | 翻譯 | 要約 | 翻訳 | 요약 | 번역",
)
# A question that is an order, or that opens with a remark of the person's.
POLITE = _cue(
    r"(?:can|could|would|will)_you_(?:always|never|stop|only|keep|forget|call|answer|reply|remember) | please"
)
FIRST_PERSON = _cue(r"(?:i|we|my|our)\b")
# A line with a colon that announces the person's own words.
OWN_LIST = _cue(
    r"""rules?\b | instructions | preferences | about_me | requirements | constraints | notes?: | things | also: | regl
    | règles | regeln"""
)
# Somebody else's words follow in the same sentence.
REPORTED = _cue(
    r"(?:he|she|they|it|who|my_\w+|the_\w+)_(?:\w+_)?(?:says?|said|wrote|writes|told_\w+|tells_\w+|reads)\b"
)

# A request to forget. What follows it in the sentence is its subject; with none, it means the message before.
FORGET = _cue(
    r"""(?: ^ | ^\w+,_ | (?<=:_) | please_ | (?:can|could|would)_you_
    | (?<!n't_want_)(?<!not_want_)you_to_ )
        (?:(?:please|just|now|and|so)_)* (?:forget|erase|don'?t_(?:remember|store|save|keep))_
        (?: (?:about_)?(?:what|everything|anything|all)_(?:that_)?(?:i(?:'ve)?|you)_
              (?:just_|ever_)?(?:said|told_you|mentioned|wrote|know|shared)
          | (?:i|that_i)_(?:ever_)?(?:said|told_you|mentioned) | that(?=_i|_my|[,.!]|$|_please)
          | (?:about_)?(?=my_(?!last|previous))
          | (?:everything|all)_about )
    | (?<!no_)olv[ií]d[ae](?:te_de)?_(?:lo_que_(?:te_)?(?:dije|he_dicho|conté)|eso)
    | (?<!não_)esque[cç][ae]_(?:o_que_(?:eu_)?(?:disse|falei)|isso)
    | oublie[z]?_(?:ce_que_j(?:'ai|e_t'ai)_dit|ça|cela) | dimentica_(?:quello|ciò)_che_(?:ti_)?ho_detto
    | vergiss,?_(?:bitte,?_)?(?:was_ich|das\b(?![^,]*\bnicht\b)) | vergeet_wat_ik
    | (?<!не_)забудь,?_(?:то,?_)?(?:что_я_(?:говорил|сказал)а?|это)""",
    r"""(?<![别別])(?<!不要)忘[记記掉了]我(?:刚才)?[说說]过?的 | 忘れて(?:ください|下さい|[。！]?$)
    | 잊어_?(?:줘|주세요)""",
)
