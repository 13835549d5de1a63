//! Stores that earlier builds wrote. Each archive in `tests/stores` stays as it is, for good.

use crate::support::*;

tests![every_earlier_store_opens_whole: ANY];

fn every_earlier_store_opens_whole() {
    for archive in sh("ls source/tests/stores/*.tar.gz").ok().lines() {
        // Beside the store, it has what its build listed and served.
        sh(format!("rm -rf store && tar --no-same-owner -xzf {archive} && providerfs verify")).ok();
        for command in ["list", "generations"] {
            let then: Vec<serde_json::Value> = serde_json::from_str(&read(format!("{command}.json"))).unwrap();
            let now = sh(format!("providerfs {command} --json")).json();
            assert_eq!(now.as_array().unwrap().len(), then.len());
            for (index, row) in then.iter().enumerate() {
                row.as_object()
                    .unwrap()
                    .iter()
                    .for_each(|(field, value)| assert_eq!(&now[index][field], value, "{field}"));
            }
        }
        mount("");
        assert_eq!(tree("cache"), tree("served"));
        sh("providerfs rollback && providerfs rollback && providerfs verify").ok();
        Puppet::named("terraform").install(&Package::small("new", "1.0.0")).unwrap();
        sh("providerfs gc --max-size 0 --min-idle 0").ok();
        assert!(list().iter().any(|package| package["pinned"] == true));
        unmount();
    }
}
