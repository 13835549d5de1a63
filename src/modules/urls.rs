//! Repository URLs, which can hold a password or a token.

use url::Url;

pub struct RepositoryUrl {
    /// As the client gave it. It goes to git alone, and never to a file or a message.
    pub given: String,
    /// Without the user name and the password. It names the mirror.
    pub name: String,
    /// Whether the URL itself lets anybody ask, which needs HTTP and no user name.
    pub may_be_public: bool,
}

impl RepositoryUrl {
    /// Returns `None` for a local repository, and for a URL with a query, which may be a secret.
    pub fn parse(given: &str) -> Option<Self> {
        let mut url: Url = Url::parse(given).ok().filter(|url| url.query().is_none() && url.fragment().is_none())?;
        let is_http: bool = ["https", "http"].contains(&url.scheme());
        if !is_http && !["ssh", "git"].contains(&url.scheme()) {
            return None;
        }
        let has_login: bool = !url.username().is_empty() || url.password().is_some();
        url.set_password(None).and_then(|()| url.set_username("")).ok()?;
        Some(Self { given: given.to_owned(), name: url.into(), may_be_public: is_http && !has_login })
    }
}

/// Removes the user name and the password from each URL in a message of git's.
pub fn without_logins(message: &str) -> String {
    let strip = |piece: &'_ str| -> String {
        let authority: &str = piece.split(|c: char| c == '/' || c.is_whitespace()).next().unwrap_or_default();
        authority.rfind('@').and_then(|at| piece.get(at + 1..)).unwrap_or(piece).to_owned()
    };
    message.split("://").map(strip).collect::<Vec<String>>().join("://")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_holds_no_secret() {
        for (given, expected) in [
            ("https://Host.example/a/b.git", Some(("https://host.example/a/b.git", true))),
            ("https://token@h/a", Some(("https://h/a", false))),
            ("http://me:p%40ss@h:8/a", Some(("http://h:8/a", false))),
            ("ssh://git@h:22/a", Some(("ssh://h:22/a", false))),
            ("https://h/a?token=x", None),
            ("file:///a", None),
            ("ext::sh -c x", None),
            ("/a", None),
        ] {
            let url = RepositoryUrl::parse(given);
            assert_eq!(url.as_ref().map(|url| (url.name.as_str(), url.may_be_public)), expected, "{given}");
        }
        assert_eq!(without_logins("for 'https://a:b@c@h': see https://h/x@y"), "for 'https://h': see https://h/x@y");
    }
}
