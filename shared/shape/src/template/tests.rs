use std::process::Command;

use proptest::{collection, prelude::*, sample, test_runner::RngSeed};

use super::*;

fn render(template: &str, value: &[u8]) -> Result<Vec<u8>, String> {
    let names: [FileName; 4] = ["value", "user", "db-host", "empty"].map(|it| it.parse().unwrap());
    let inputs = names
        .iter()
        .zip([value, b"app", b"db.example", b""])
        .collect();
    let rendered = Template::parse(template).and_then(|it| it.render(&inputs));
    rendered.map(|it| it.to_vec()).map_err(|it| it.0)
}

fn text(template: &str, value: &str) -> String {
    String::from_utf8(render(template, value.as_bytes()).unwrap()).unwrap()
}

#[test]
fn it_renders_as_go_does() {
    for (template, wanted) in [
        ("", ""),
        ("a } }} { b", "a } }} { b"),
        ("{{.user}}:{{ .value | toString }}", "app:p w&'*~"),
        (
            r#"{{ index . "db-host" }} {{ "user" | index . }}"#,
            "db.example app",
        ),
        ("a \n{{- .user -}}\r\n b {{- /* }} */ -}} c", "aappbc"),
        (
            r#"{"auth":"{{ printf "%s:%s" .user .value | b64enc }}"}"#,
            r#"{"auth":"YXBwOnAgdyYnKn4="}"#,
        ),
        (
            r#"{{ printf "%q 100%% %d %v" .user 8 (.user | upper) }}"#,
            r#""app" 100% 8 APP"#,
        ),
        (
            r#"{{ "YXBw\n" | b64dec | trimPrefix "a" | trimSuffix "x" }}"#,
            "pp",
        ),
        (r#"{{ "}}" }}{{ `a\n` }}{{ "\u00e9\"" }}"#, "}}a\\né\""),
        (
            "{{ .value | urlquery }} {{ urlEscape .value }}",
            "p+w%26%27%2A~ p%20w%26%27%2A~",
        ),
        (
            r#"k:{{ "a\nb" | nindent 2 }}|{{ indent 1 "a" }}"#,
            "k:\n  a\n  b| a",
        ),
        (
            r#"{{ .empty | default "x" }}{{ .user | default "x" | replace "p" "qq" }}"#,
            "xaqqqq",
        ),
        (
            r#"{{ if .empty }}a{{ else if eq .user "app" }}b{{ else }}c{{ end }}{{ if not .user }}d{{ end }}"#,
            "b",
        ),
        (
            r#"{{ if ne .user "app" }}{{ .absent }}{{ end }}{{ trim " a " | lower }}"#,
            "a",
        ),
    ] {
        assert_eq!(text(template, "p w&'*~"), wanted, "{template}");
    }
    assert_eq!(render("{{ .value | b64dec }}", b"/wA=").unwrap(), [255, 0]);
}

#[test]
fn a_mistake_says_where_it_is_and_what_to_write() {
    let doubling = format!(
        "{{{{ .value{} }}}}",
        r#" | replace "" "0123456789""#.repeat(8)
    );
    let (pipes, parentheses) = (
        format!("{{{{ .user{} }}}}", "|trim".repeat(40)),
        format!("{{{{{}", "(".repeat(99_999)),
    );
    let (conditions, chain) = (
        "{{if 1}}".repeat(9999),
        "{{if 1}}".to_owned() + &"{{else if 1}}".repeat(9999),
    );
    for (template, words) in [
        ("\n\n{{ .pasword }}", "line 3: there is no key pasword"),
        ("{{ .db-host }}", "index . \"the-key\""),
        ("{{ .user.name }}", "use extract"),
        ("{{ user }}", "A key begins with a dot"),
        ("{{ b64enc user }}", "write .user"),
        ("{{ .user ", "has no `}}`"),
        ("{{ . }}", "needs a key"),
        ("{{ range .user }}{{ end }}", "no loops"),
        ("{{ $a := .user }}", "no variables"),
        (
            "{{ if .user }}\n",
            "line 2: the `if` of line 1 needs an `end`",
        ),
        ("{{ end }}", "has no `if`"),
        ("{{ .user | trimPrefix 'a' }}", "plain double quotes"),
        ("{{ .user | trimPrefix }}", "takes 2"),
        ("{{ env \"HOME\" }}", "no function env"),
        ("{{ printf \"%999999s\" .user }}", "printf has only"),
        ("{{ printf \"%s%\" .user }}", "printf has only"),
        ("{{ .value | printf }}", "its format first"),
        ("{{ index . .value }}", "with the key in quotes"),
        ("{{ .value | b64dec }}", "not Base64"),
        (&doubling, "over 1 MiB"),
        (&pipes, "within each other"),
        (&parentheses, "within each other"),
        (&conditions, "within each other"),
        (&chain, "within each other"),
    ] {
        let said = render(template, b"hunter2").unwrap_err();
        assert!(
            said.contains(words) && !said.contains("hunter2"),
            "{template:.40}: {said}"
        );
    }
}

#[test]
fn a_shell_reads_a_quoted_value_as_it_is() {
    let value = "a'b\"$(echo no) `x` \\ \n*";
    let script = text("printf %s {{ shellQuote .value }}", value);
    let output = Command::new("sh").args(["-c", &script]).output().unwrap();
    assert_eq!(output.stdout, value.as_bytes());
}

fn fragments() -> impl Strategy<Value = String> {
    let all = [
        "{{", "}}", "{{- ", " -}}", " ", " ", "|", "(", ")", ".", ".value", ".value", "\"",
        "\"%s\"", "\"\"", "`", "9", "é", "\n", "/*", "*/", "if ", "else", "end", "index ",
        "printf ", "replace ", "nindent ", "b64dec ", "eq ", "default ", "quote ",
    ];
    collection::vec(sample::select(all.to_vec()), 0..12)
        .prop_map(|it| format!("{{{{{}}}}}", it.concat()))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(2048) })]

    #[test]
    fn no_template_panics_or_puts_a_value_into_an_error(template in fragments()) {
        if let Err(said) = render(&template, b"hunter2!") {
            prop_assert!(said.starts_with("line ") && !said.contains("hunter2"), "{said}");
        }
    }

    #[test]
    fn each_quoting_gives_the_value_back(value in any::<String>(), control in "[\\x00-\\xa0\u{2028}]{0,4}") {
        let value = value + &control;
        prop_assert_eq!(&text("{{ .value }}", &value), &value);
        prop_assert_eq!(&text("{{ .value | b64enc | b64dec }}", &value), &value);
        let quoted = text("{{ toJson .value }}", &value);
        prop_assert!(!quoted.contains(char::is_control));
        prop_assert_eq!(&serde_json::from_str::<String>(&quoted).unwrap(), &value);
        let query = text("a={{ urlquery .value }}&b={{ urlEscape .value }}", &value);
        let pairs = form_urlencoded::parse(query.as_bytes());
        prop_assert_eq!(Vec::from_iter(pairs.map(|it| it.1)), [&*value, &*value]);
    }
}
