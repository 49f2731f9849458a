//! Builds and parses LDIF. Every value is encoded, so none can inject syntax.

use base64::prelude::{BASE64_STANDARD, Engine};
use keyrail_kerberos::{Password, Principal};
use keyrail_messages::keytabs::Directory;
use zeroize::Zeroizing;

const PRINCIPAL: &str = "userPrincipalName";
const KEY_VERSION: &str = "msDS-KeyVersionNumber";
const STAMP: &str = "adminDescription";
const MAX_COMMON_NAME_LEN: usize = 64;
/// A normal account whose password does not expire.
const ACCOUNT_CONTROL: &str = "66048";
/// AES-128 and AES-256.
const ENCRYPTION_TYPES: &str = "24";

#[derive(Debug, PartialEq, Eq)]
pub struct User {
    /// The distinguished name.
    pub name: String,
    pub principal: String,
    pub key_version: Option<u32>,
    /// See [`Password::stamp`].
    pub stamp: Option<String>,
}

impl User {
    pub const ATTRIBUTES: [&str; 3] = [PRINCIPAL, KEY_VERSION, STAMP];

    /// The first entry in ldapsearch's output, whose lines must not be wrapped.
    pub fn read(ldif: &str) -> Option<Self> {
        let entry = ldif
            .lines()
            .skip_while(|line| !line.starts_with("dn:"))
            .take_while(|line| !line.is_empty());
        let get = |wanted: &str| {
            let mut attributes = entry.clone().filter_map(|line| line.split_once(':'));
            let (_, value) = attributes.find(|(name, _)| name.eq_ignore_ascii_case(wanted))?;
            match value.strip_prefix(':') {
                Some(encoded) => {
                    String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()
                }
                None => Some(value.trim_start().to_owned()),
            }
        };
        let key_version = get(KEY_VERSION).and_then(|version| version.parse().ok());
        Some(Self {
            name: get("dn")?,
            principal: get(PRINCIPAL)?,
            key_version,
            stamp: get(STAMP),
        })
    }
}

pub fn filter(principal: &Principal) -> String {
    format!("({PRINCIPAL}={})", escaped(&principal.to_string()))
}

pub fn create(
    directory: &Directory,
    principal: &Principal,
    password: &Password,
    random_character: impl FnMut() -> char,
) -> Zeroizing<String> {
    let common_name = principal.shortened(&principal.to_string(), MAX_COMMON_NAME_LEN);
    let account_name = directory.account_names.as_ref().map(|names| {
        let random = std::iter::repeat_with(random_character).take(names.random_characters.into());
        line(
            "sAMAccountName",
            names.prefix.chars().chain(random).collect::<String>(),
        )
    });
    let lines = [
        line(
            "dn",
            format!("CN={},{}", escaped(&common_name), directory.users),
        ),
        "changetype: add\n".to_owned(),
        line("objectClass", "user"),
        line("instanceType", "4"),
        line(
            "objectCategory",
            format!("CN=Container,{}", directory.schema),
        ),
        line("userAccountControl", ACCOUNT_CONTROL),
        line("msDS-SupportedEncryptionTypes", ENCRYPTION_TYPES),
        line(PRINCIPAL, principal.to_string()),
        line("servicePrincipalName", principal.name()),
        account_name.unwrap_or_default(),
        password
            .stamp()
            .map(|stamp| line(STAMP, stamp))
            .unwrap_or_default(),
        password_line(password),
    ];
    Zeroizing::new(lines).concat().into()
}

pub fn reset(user: &User, password: &Password) -> Zeroizing<String> {
    let lines = [
        line("dn", &user.name),
        "changetype: modify\nreplace: unicodePwd\n".to_owned(),
        password_line(password),
        // Not `replace`: this fails if another replica was first, whose key version would otherwise
        // go stale.
        user.stamp
            .as_ref()
            .map(|old| format!("-\ndelete: {STAMP}\n{}", line(STAMP, old)))
            .unwrap_or_default(),
        format!("-\nadd: {STAMP}\n"),
        password
            .stamp()
            .map(|stamp| line(STAMP, stamp))
            .unwrap_or_default(),
    ];
    Zeroizing::new(lines).concat().into()
}

/// Whether `change` gives its user this stamp.
pub fn sets(change: &str, stamp: &str) -> bool {
    change.contains(&line(STAMP, stamp))
}

fn password_line(password: &Password) -> String {
    let quoted = ["\"", password.expose(), "\""]
        .into_iter()
        .flat_map(str::encode_utf16);
    line(
        "unicodePwd",
        Zeroizing::new(quoted.flat_map(u16::to_le_bytes).collect::<Vec<_>>()),
    )
}

fn line(name: &str, value: impl AsRef<[u8]>) -> String {
    format!("{name}:: {}\n", BASE64_STANDARD.encode(value))
}

/// Filters (RFC 4515) and distinguished names (RFC 4514) both read a backslash and two digits as
/// one byte.
fn escaped(text: &str) -> String {
    let spell = |byte: u8| match byte {
        _ if byte.is_ascii_alphanumeric() || b"-._/@:".contains(&byte) => {
            char::from(byte).to_string()
        }
        _ => format!("\\{byte:02x}"),
    };
    text.bytes().map(spell).collect()
}

#[cfg(test)]
mod tests {
    use keyrail_messages::keytabs::AccountNames;
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn entries_are_read_whether_plain_or_encoded() {
        let ldif = "# refldaps://x\n\ndn:: Q049w6k=\nuserPrincipalName: HTTP/::1@R\nmsds-keyversionnumber: 300\n\ndn: b\nadminDescription: b\n";
        let user = User {
            name: "CN=é".into(),
            principal: "HTTP/::1@R".into(),
            key_version: Some(300),
            stamp: None,
        };
        assert_eq!(User::read(ldif), Some(user));
        assert_eq!(User::read("# refldaps://x\n\n"), None);
    }

    #[test]
    fn text_is_never_syntax() {
        assert_eq!(escaped("a*)(b=\\,c+\0"), r"a\2a\29\28b\3d\5c\2cc\2b\00");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(389), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_new_user_reads_back_whatever_the_class_holds(users in "(?s).{0,20}", prefix in "(?s).{0,5}") {
            let directory = Directory {
                server: "dc".parse().unwrap(),
                users: users.clone(),
                schema: users.clone(),
                account_names: Some(AccountNames { prefix, random_characters: 3 }),
                resets_unknown_passwords: false,
            };
            let (principal, password) = ("HTTP/a@R".to_owned().try_into().unwrap(), Password::generate().unwrap());
            let change = create(&directory, &principal, &password, || 'x');
            let user = User::read(&change).unwrap();
            prop_assert_eq!(change.lines().count(), 12);
            prop_assert_eq!((user.name, user.stamp), (format!("CN=HTTP/a@R,{users}"), password.stamp()));
        }
    }
}
