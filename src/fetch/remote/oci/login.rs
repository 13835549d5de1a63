//! Answers an OCI registry's challenge, with a login or with a token from its *realm*, the auth server that it names.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use http_auth::ChallengeRef;
use serde::Deserialize;
use url::Url;

use crate::fetch::remote::access::Access;
use crate::fetch::remote::error::{RemoteError, shown};
use crate::fetch::remote::http::{Document, Http};
use crate::fetch::remote::urls::{authority, basic, bearer};
use crate::terraform::config::{Config, OciLogin, OciRepository, Secret};

const MAX_TOKEN_REPLY: u64 = 128 << 10;

#[derive(Deserialize)]
struct Tokens {
    token: Option<String>,
    access_token: Option<String>,
}

struct Asker {
    config: Arc<Config>,
    repository: OciRepository,
    base: Url,
    has_login: Arc<AtomicBool>,
}

pub fn access(config: &Arc<Config>, repository: &OciRepository, base: &Url) -> Access {
    let has_login: Arc<AtomicBool> = Arc::default();
    let asker: Asker = Asker {
        config: Arc::clone(config),
        repository: repository.clone(),
        base: base.clone(),
        has_login: Arc::clone(&has_login),
    };
    let answer = move |challenges: &str, refused: Option<&Secret>| asker.answer(challenges, refused);
    Access::to_repository(base, Arc::new(answer), has_login, remedy(repository))
}

fn remedy(repository: &OciRepository) -> String {
    format!(
        "give a login that may pull {repository}, in an oci_credentials block or with `docker login {}`",
        repository.host
    )
}

fn parameter(challenge: &ChallengeRef<'_>, name: &str) -> Option<String> {
    challenge.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.to_unescaped())
}

/// Whether the realm is in the registry's domain or its parent, as `auth.docker.io` is for `registry-1.docker.io`.
fn is_related(realm: &Url, registry: &Url) -> bool {
    let Some(host) = registry.domain() else { return realm.host() == registry.host() };
    let domain: &str =
        host.split_once('.').map(|(_, parent)| parent).filter(|parent| parent.contains('.')).unwrap_or(host);
    realm.domain().is_some_and(|realm| format!(".{realm}").ends_with(&format!(".{domain}")))
}

impl Asker {
    fn answer(&self, challenges: &str, refused: Option<&Secret>) -> Result<Option<Secret>, RemoteError> {
        let challenges: Vec<ChallengeRef<'_>> = http_auth::parse_challenges(challenges).unwrap_or_default();
        let of_scheme =
            |scheme: &str| challenges.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case(scheme));
        let login: Option<OciLogin> =
            self.config.oci_credentials.login(&self.repository).map_err(RemoteError::Other)?;
        self.has_login.fetch_or(login.is_some(), Ordering::Relaxed);
        match (of_scheme("bearer"), of_scheme("basic").is_some(), login) {
            (Some(_), _, Some(OciLogin::Tokens { access, .. })) if refused.is_none() => Ok(Some(bearer(&access))),
            (Some(challenge), _, login) => self.get_token(challenge, login).map(|token| Some(bearer(&token))),
            (None, true, Some(OciLogin::Password(login))) => Ok(Some(basic(&login))),
            (None, _, _) => Ok(None),
        }
    }

    fn get_token(&self, challenge: &ChallengeRef<'_>, login: Option<OciLogin>) -> Result<Secret, RemoteError> {
        let realm: Option<Url> = parameter(challenge, "realm").and_then(|realm| realm.parse().ok());
        let mut realm: Url = (realm.filter(|realm| realm.scheme() == "https"))
            .ok_or_else(|| RemoteError::reply(&self.base, "it names no HTTPS server to ask for a token"))?;
        // Drop any scope that the registry chose, so that the token can only pull this repository.
        let own: Vec<(String, String)> = realm.query_pairs().into_owned().filter(|(name, _)| name != "scope").collect();
        realm.query_pairs_mut().clear().extend_pairs(own);
        realm.set_fragment(None);
        // Only the registry's own login is ever sent, because the token that it earns goes to the registry.
        let (host, registry) = (authority(&realm), &self.repository.host);
        let (login, remedy): (Option<OciLogin>, String) = if is_related(&realm, &self.base)
            || self.config.oci_credentials.has_block_for(&host)
        {
            (login, remedy(&self.repository))
        } else {
            let remedy: String = format!(
                "{registry} has its tokens given there, but its login goes to no other domain: to allow it, repeat that login in \
                     an `oci_credentials \"{host}\"` block"
            );
            (None, remedy)
        };
        let scope: String = format!("repository:{}:pull", self.repository.path);
        let service: Option<String> = parameter(challenge, "service");
        let mut fields: Vec<(&str, &str)> = vec![("scope", &scope)];
        fields.extend(service.as_deref().map(|service| ("service", service)));
        let http: Http = Http::new(&self.config);
        let document: Document = if let Some(OciLogin::Tokens { refresh, .. }) = &login {
            fields.extend([
                ("grant_type", "refresh_token"),
                ("client_id", "providerfs"),
                ("refresh_token", refresh.reveal()),
            ]);
            http.post(&realm, &fields, &remedy, MAX_TOKEN_REPLY)?
        } else {
            realm.query_pairs_mut().extend_pairs(fields);
            let header: Option<Secret> =
                if let Some(OciLogin::Password(login)) = &login { Some(basic(login)) } else { None };
            http.require(&realm, &Access::new(&realm, header, remedy), &[], MAX_TOKEN_REPLY)?
        };
        let Tokens { token, access_token } = document.json()?;
        let token: Option<String> = [access_token, token].into_iter().flatten().find(|token| !token.is_empty());
        token.map(|token| Secret::new(&token)).ok_or_else(|| {
            RemoteError::Other(format!("{} gave no token for {}; ask whoever runs it", shown(&realm), self.repository))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_realm_is_related_only_within_the_registrys_domain() {
        for (realm, registry, expected) in [
            ("auth.docker.io", "registry-1.docker.io", true),
            ("gitlab.com", "registry.gitlab.com", true),
            ("localhost:1", "localhost:2", true),
            ("other.io", "ghcr.io", false),
            ("notdocker.io", "registry-1.docker.io", false),
            ("11.0.0.1", "10.0.0.1", false),
        ] {
            let url = |host| Url::parse(&format!("https://{host}")).unwrap();
            assert_eq!(is_related(&url(realm), &url(registry)), expected, "{realm} {registry}");
        }
    }
}
