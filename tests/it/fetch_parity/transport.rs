//! Proxies, certificates and HTTP.

use std::time::Duration;

use super::{MIRROR, REFUSED, REGISTRY, Table};
use crate::support::https::{BEHIND_PROXY, tls_from};
use crate::support::proxies::{socks, squid};
use crate::support::*;

pub fn cases(table: &Table) {
    proxies(table);
    certificates(table);
    downloads(table);
}

fn proxies(table: &Table) {
    let (_squid, socks) = (squid(), socks());
    // Only the proxies can resolve this host's name.
    let behind = |name, variables: &str| table.case_on(BEHIND_PROXY, name).env(variables);
    behind("no proxy", "").gives(REFUSED);
    behind("squid", "HTTPS_PROXY=http://127.0.0.1:3128").gives(REGISTRY);
    behind("a proxy with no scheme", "https_proxy=localhost:3128").gives(REGISTRY);
    behind("a proxy with a slash", "HTTPS_PROXY=http://localhost:3128/").gives(REGISTRY);
    behind("a proxy's login", "HTTPS_PROXY=http://me:hush%40@127.0.0.1:3129").gives(REGISTRY);
    behind("an at sign in that", "HTTPS_PROXY=http://me:hush@@127.0.0.1:3129").gives(REGISTRY);
    behind("a wrong login", "HTTPS_PROXY=http://me:hush@127.0.0.1:3129").says(&["proxy wants a login"]).gives(REFUSED);
    behind("HTTP_PROXY for HTTPS", "HTTP_PROXY=http://127.0.0.1:3128").gives(REFUSED);
    behind("ALL_PROXY", "ALL_PROXY=http://127.0.0.1:3128").gives(REFUSED);
    behind("an exempt host", "HTTPS_PROXY=http://127.0.0.1:3128 no_proxy=a,.EXAMPLE").gives(REFUSED);
    behind("socks5", &format!("HTTPS_PROXY=socks5://127.0.0.1:{socks}")).gives(REGISTRY);
    behind("socks5h with a login", &format!("HTTPS_PROXY=socks5h://me:hush@127.0.0.1:{socks}")).gives(REGISTRY);
    behind("socks4", &format!("HTTPS_PROXY=socks4://127.0.0.1:{socks}")).says(&["HTTPS_PROXY is not"]).gives(REFUSED);
    table.case("a proxy that is down").env("HTTPS_PROXY=http://127.0.0.1:1").gives(REFUSED);
    let garbled = table.case("A proxy variable that is no URL").env("HTTPS_PROXY=127.0.0.1:port");
    garbled.says(&["HTTPS_PROXY is not"]).differs([REGISTRY; 2], [REFUSED; 2]);

    let plain = Upstream::with(80, None);
    for (name, proxy) in [
        ("a plain zip, with CONNECT only to 443", "127.0.0.1:3128"),
        ("the same with a login", "me:hush%40@127.0.0.1:3129"),
    ] {
        let case = table.case(name).env(&format!("HTTP_PROXY=http://{proxy}"));
        plain.put(&case.release.zip, table.registry.get(&case.release.zip));
        let url = format!("http://{BEHIND_PROXY}{}", case.release.zip);
        case.amend(|document| document["download_url"] = url.into()).gives(REGISTRY);
    }
}

fn certificates(table: &Table) {
    let make = |name: &str, flags: &str| {
        let start = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
        sh(format!("{start} -subj /CN={name} -keyout {name}.key -out {name}.pem {flags}")).ok();
    };
    let (local, leaf) = ("-addext subjectAltName=DNS:localhost", "-addext basicConstraints=CA:FALSE");
    make("system", "");
    make("company", "");
    make("public", &format!("{local} {leaf} -CA system.pem -CAkey system.key"));
    make("inside", &format!("{local} {leaf} -CA company.pem -CAkey company.key"));
    make("signing", &format!("{local} -CA company.pem -CAkey company.key"));
    make("own", local);
    make("misnamed", "-addext subjectAltName=DNS:other");
    let mut expired = rcgen::CertificateParams::new(["localhost".to_owned()]).unwrap();
    (expired.not_after, expired.is_ca) =
        (rcgen::date_time_ymd(2020, 1, 1), rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained));
    let key = rcgen::KeyPair::generate().unwrap();
    write("expired.pem", expired.self_signed(&key).unwrap().pem());
    write("expired.key", key.serialize_pem());
    sh("mkdir roots more empty && cp system.pem roots/ca-certificates.crt && cp company.pem more").ok();
    sh("mount --bind roots /etc/ssl/certs").ok();

    let served_by = |name, certificate: &str, variables: &str| {
        let (case, mirror) = (table.case(name), Upstream::with(0, Some(tls_from(certificate))));
        mirror.add(&Package::new(case.package.name(), "1.0.0", MIRROR));
        case.methods(&format!("network_mirror {{ url = {:?} }}", mirror.url("/mirror/"))).env(variables)
    };
    served_by("the system's root", "public", "SSL_CERT_FILE=").gives(MIRROR);
    served_by("the system's root, beside a company's", "public", "SSL_CERT_FILE=/tmp/company.pem").gives(MIRROR);
    served_by("the system's file, beside a directory", "public", "SSL_CERT_FILE= SSL_CERT_DIR=/tmp/more").gives(MIRROR);
    served_by("both replaced", "public", "SSL_CERT_FILE=/tmp/company.pem SSL_CERT_DIR=/tmp/empty").gives(REFUSED);
    served_by("a missing file", "public", "SSL_CERT_FILE=/tmp/missing").says(&["gives no certificate"]).gives(MIRROR);
    served_by("a company's root", "inside", "SSL_CERT_FILE=/tmp/company.pem").gives(MIRROR);
    served_by("the second directory", "inside", "SSL_CERT_DIR=/tmp/empty:/tmp/more").gives(MIRROR);
    served_by("an unknown root", "inside", "").says(&["cannot trust"]).gives(REFUSED);
    served_by("the server's own certificate as a root", "inside", "SSL_CERT_FILE=/tmp/inside.pem").gives(MIRROR);
    served_by("self-signed", "own", "SSL_CERT_FILE=/tmp/own.pem").gives(MIRROR);
    served_by("self-signed, and not named", "own", "SSL_CERT_FILE=/tmp/misnamed.pem").gives(REFUSED);
    served_by("self-signed for another host", "misnamed", "SSL_CERT_FILE=/tmp/misnamed.pem").gives(REFUSED);
    served_by("self-signed and expired", "expired", "SSL_CERT_FILE=/tmp/expired.pem").gives(REFUSED);
    let name = "A server's certificate that may sign others, and is not itself a root";
    served_by(name, "signing", "SSL_CERT_FILE=/tmp/company.pem").differs([MIRROR; 2], [REFUSED; 2]);

    let case = table.case("TLS with only CBC ciphers").env("SSL_CERT_DIR=/tmp/more");
    write("zip", case.package.zip());
    let flags = "-accept 127.0.0.1:8443 -WWW -cert inside.pem -key inside.key -tls1_2 -cipher ECDHE-ECDSA-AES128-SHA";
    let _server = background(format!("exec openssl s_server {flags} >/dev/null 2>&1"));
    wait_until("it listens", || std::net::TcpStream::connect("127.0.0.1:8443").is_ok());
    let case = case.amend(|document| document["download_url"] = "https://localhost:8443/zip".into());
    case.says(&["unsupported"]).differs([REGISTRY; 2], [REFUSED; 2]);
}

fn downloads(table: &Table) {
    let (registry, files) = (&table.registry, Upstream::start());
    let case = table.case("a login in a redirect");
    let zip = registry
        .get(&case.release.zip)
        .only_if(|request| request.headers.get("authorization").is_some_and(|login| login == "Basic bWU6aHVzaA=="));
    files.put("/login.zip", zip);
    registry.put(&case.release.zip, Reply::redirect(files.url("/login.zip").replace("://", "://me:hush@")));
    case.gives(REGISTRY);

    for (name, is_redirected) in [("a quote in a signed query", false), ("the same after a redirect", true)] {
        let (case, url) = (table.case(name), files.url("/signed.zip?name=UTF-8''hush%20a&b=%27"));
        files.put(
            "/signed.zip",
            registry.get(&case.release.zip).only_if(|request| request.query == "name=UTF-8''hush%20a&b=%27"),
        );
        registry.put(&case.release.zip, Reply::redirect(&url));
        let url = if is_redirected { case.release.zip.clone() } else { url };
        // Go keeps a redirect's query as it is, and so does Terraform's downloader.
        case.amend(|document| document["download_url"] = url.into()).gives(REGISTRY);
    }

    let case = table.case("a zip that starts late").env("TF_REGISTRY_CLIENT_TIMEOUT=1");
    registry.put(&case.release.zip, Reply { delay: Duration::from_secs(4), ..registry.get(&case.release.zip) });
    case.gives(REGISTRY);

    let (case, plain) = (table.case("A redirect from HTTPS to HTTP"), Upstream::with(0, None));
    plain.put("/plain.zip", registry.get(&case.release.zip));
    registry.put(&case.release.zip, Reply::redirect(format!("http://localhost:{}/plain.zip", plain.port)));
    case.differs([REGISTRY; 2], [REFUSED; 2]);
}
