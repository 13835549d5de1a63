//! The proxy variables, read as Go reads them. `ureq`'s own reading sends HTTPS to `HTTP_PROXY`, and
//! takes a name in `NO_PROXY` for that host alone.

use std::net::IpAddr;

use ipnet::IpNet;
use url::Url;

use super::error::{RemoteError, is_transient_status, shown};
use super::urls::authority;
use crate::terraform::config::path_variable;

pub const LOGIN_REMEDY: &str = "the proxy wants a login: put one in its variable, as http://USER:PASSWORD@HOST:PORT";

pub enum Route {
    Direct,
    /// Through a SOCKS proxy, or an HTTP proxy's `CONNECT`.
    Tunnel(ureq::Proxy),
    /// An HTTP proxy that is sent the whole URL, since many allow `CONNECT` only to port 443.
    Forward(Url),
}

/// Chooses the route to `url`. An invalid proxy setting is an error, where Go would ignore it and connect directly.
pub fn route(url: &Url) -> Result<Route, RemoteError> {
    let either_case = |name: &str| -> Option<String> {
        Some(path_variable(name).or_else(|| path_variable(&name.to_lowercase()))?.to_string_lossy().trim().to_owned())
    };
    let name: &str = if url.scheme() == "https" { "HTTPS_PROXY" } else { "HTTP_PROXY" };
    let Some(setting) = either_case(name).filter(|_| !is_exempt(url, &either_case("NO_PROXY").unwrap_or_default()))
    else {
        return Ok(Route::Direct);
    };
    // The value may hold a password, so it is not quoted.
    let invalid =
        || RemoteError::Other(format!("{name} is not a proxy's URL; write http://HOST:PORT, or https or socks5"));
    let setting: String = if setting.contains("://") { setting } else { format!("http://{setting}") };
    let proxy: Url = setting.parse().ok().filter(Url::has_host).ok_or_else(invalid)?;
    let scheme: &str = match proxy.scheme() {
        "http" | "https" if url.scheme() == "http" => return Ok(Route::Forward(proxy)),
        scheme @ ("http" | "https") => scheme,
        // Go has the proxy resolve the host name under both schemes.
        "socks5" | "socks5h" => "socks5h",
        _ => return Err(invalid()),
    };
    let login: &str = &proxy[url::Position::BeforeUsername..url::Position::BeforeHost];
    ureq::Proxy::new(&format!("{scheme}://{login}{}", authority(&proxy))).map(Route::Tunnel).map_err(|_| invalid())
}

fn is_exempt(url: &Url, no_proxy: &str) -> bool {
    let host: &str = url.host_str().unwrap_or_default();
    let address: Option<IpAddr> = host.trim_matches(['[', ']']).parse().ok();
    let port: String = format!(":{}", url.port_or_known_default().unwrap_or_default());
    let covers = |entry: &str| {
        let name: &str = entry.strip_suffix(&port).unwrap_or(entry);
        match (address, name.trim_start_matches('*').strip_prefix('.')) {
            _ if entry == "*" => true,
            (Some(address), _) => {
                name.trim_matches(['[', ']']).parse() == Ok(address)
                    || name.parse::<IpNet>().is_ok_and(|net| net.contains(&address))
            }
            (None, Some(domain)) => host.ends_with(&format!(".{domain}")),
            (None, None) => !name.is_empty() && (host == name || host.ends_with(&format!(".{name}"))),
        }
    };
    host == "localhost"
        || address.is_some_and(|address| address.is_loopback())
        || no_proxy.to_lowercase().split(',').map(str::trim).any(covers)
}

/// The error for a proxy that has refused to open a tunnel. A proxy that could not reach the server has not refused.
pub fn refusal(url: &Url, error: &ureq::Error) -> Option<RemoteError> {
    const REMEDY: &str = "the proxy refused it, so ask whoever runs the proxy to allow that host";
    match error {
        // ureq gives the status only as text, which ends as in `403/403`.
        ureq::Error::ConnectProxyFailed(cause) => {
            let status: u16 = cause.rsplit('/').next()?.parse().ok()?;
            let remedy: String = if status == 407 { LOGIN_REMEDY } else { REMEDY }.to_owned();
            (!is_transient_status(status)).then(|| RemoteError::Denied { url: shown(url), status, remedy })
        }
        // A SOCKS proxy has refused the login or the host.
        ureq::Error::Io(error)
            if error.kind() == std::io::ErrorKind::PermissionDenied || error.to_string().contains("by ruleset") =>
        {
            Some(RemoteError::Other(format!(
                "cannot get {}: {error}; check the proxy's and the firewall's rules",
                shown(url)
            )))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exemptions() {
        for (url, no_proxy, expected) in [
            ("https://a.example.com", "x, Example.com", true),
            ("https://example.com", "example.com:443", true),
            ("https://example.com", "example.com:8443,.example.com,ample.com,", false),
            ("https://a.example.com", "*.example.com", true),
            ("https://10.1.2.3", "10.0.0.0/8", true),
            ("https://11.1.2.3", "10.0.0.0/8,2.3", false),
            ("https://[::1]", "", true),
            ("https://example.com", "*", true),
        ] {
            assert_eq!(is_exempt(&url.parse().unwrap(), no_proxy), expected, "{url} {no_proxy}");
        }
    }
}
