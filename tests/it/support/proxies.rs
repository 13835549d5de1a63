//! Proxies on loopback. Only they can resolve [`BEHIND_PROXY`].

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use super::harness::debian_program;
use super::https::BEHIND_PROXY;
use super::{Background, background, sh, wait_until, write};

/// Real Squid, which allows `CONNECT` only to port 443. It is open on port 3128, and on 3129 it wants the login `me:hush@`.
pub fn squid() -> Background {
    let program = debian_program("usr/sbin/squid", "squid");
    write("squid/hosts", format!("127.0.0.1 {BEHIND_PROXY}\n"));
    write(
        "squid/login",
        "#!/bin/sh\nwhile read -r line; do [ \"$line\" = 'me hush%40' ] || [ \"$line\" = 'me hush@' ] && echo OK || echo ERR; done\n",
    );
    let settings = "http_port 127.0.0.1:3128\nhttp_port 127.0.0.1:3129 name=closed\nhosts_file /tmp/squid/hosts\ndns_nameservers 127.0.0.1
        auth_param basic program /tmp/squid/login\nacl closed myportname closed\nacl known proxy_auth REQUIRED\nacl secure port 443
        http_access deny CONNECT !secure\nhttp_access deny closed !known\nhttp_access allow all\ncache deny all\ncache_mem 0
        access_log none\ncache_log /tmp/squid/log\npid_filename none\npinger_enable off\nvisible_hostname lab\nmax_filedescriptors 256
        mime_table /dev/null\nicon_directory /tmp/squid\nerror_directory /tmp/tools/debian/usr/share/squid-langpack/templates
        unlinkd_program /bin/true\nlogfile_daemon /bin/true\nnetdb_filename none\nerr_page_stylesheet /dev/null\n";
    write("squid/settings", settings);
    sh("chmod 777 squid squid/login && mount -t tmpfs none /dev/shm").ok();
    let mut squid = background(format!("exec {program} -N -f /tmp/squid/settings"));
    wait_until("it listens", || !squid.is_running() || TcpStream::connect("127.0.0.1:3129").is_ok());
    assert!(squid.is_running(), "{}", squid.wait().err);
    squid
}

/// A SOCKS5 proxy, which Squid cannot be. It takes any login. Returns its port.
pub fn socks() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || listener.incoming().flatten().for_each(|client| drop(thread::spawn(|| relay(client)))));
    port
}

fn relay(mut client: TcpStream) -> io::Result<()> {
    let reader = client.try_clone()?;
    let take = |length: u8| -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length.into()];
        (&reader).read_exact(&mut bytes).map(|()| bytes)
    };
    let [5, methods] = take(2)?[..] else { return Ok(()) };
    let has_login = take(methods)?.contains(&2);
    client.write_all(&[5, if has_login { 2 } else { 0 }])?;
    if has_login {
        let _user_and_password = (take(take(2)?[1])?, take(take(1)?[0])?);
        client.write_all(&[1, 0])?;
    }
    let [5, 1, 0, 3, length] = take(5)?[..] else { return Ok(()) };
    let (name, port) = (take(length)?, take(2)?);
    assert_eq!(name, BEHIND_PROXY.as_bytes());
    let mut server = TcpStream::connect(("127.0.0.1", u16::from_be_bytes([port[0], port[1]])))?;
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
    let mut onward = server.try_clone()?;
    thread::spawn(move || io::copy(&mut &reader, &mut onward));
    io::copy(&mut server, &mut client).map(drop)
}
