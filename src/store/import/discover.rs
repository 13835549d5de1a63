//! Finds the packages at a path, and works out what each is called.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::{Form, ImportError, Source};
use crate::package::{PACKAGE_DEPTH, PackageId, RULESET_PREFIX};
use crate::sys;
use crate::terraform::address::{Address, Invalid, Platform, Version};

const PROVIDER_PREFIX: &str = "terraform-provider-";

/// `[HOST/]NAMESPACE/TYPE[@VERSION]`, as a name to import under.
#[derive(Clone, Debug)]
pub struct Given {
    /// The name as the user typed it, because TFLint uses a plugin's source exactly as it is written.
    typed: String,
    address: Address,
    version: Option<Version>,
}

impl FromStr for Given {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (address, version): (&str, Option<&str>) = text.split_once('@').map_or((text, None), |(a, v)| (a, Some(v)));
        Ok(Self { typed: text.to_owned(), address: address.parse()?, version: version.map(str::parse).transpose()? })
    }
}

/// The `--as` and `--platform` flags, which override what the packages' paths say.
#[derive(Default)]
pub struct Naming {
    pub given: Option<Given>,
    /// For a mirror or cache, the only platform to take.
    pub platform: Option<Platform>,
}

/// The type, version and platform in `terraform-provider-TYPE_VERSION_OS_ARCH.zip`.
fn parse_zip_name(name: &str) -> Option<(String, Version, Platform)> {
    let name: String = name.to_lowercase();
    let fields: Vec<&str> = name.strip_prefix(PROVIDER_PREFIX)?.strip_suffix(".zip")?.split('_').collect();
    let [name, version, os, arch, ..] = fields.as_slice() else { return None };
    Some(((*name).to_owned(), version.parse().ok()?, format!("{os}_{arch}").parse().ok()?))
}

/// Returns the package that a mirror or cache would hold at the path with these components, if any.
fn classify(trail: &[String]) -> Option<(PackageId, Form)> {
    let provider = |host: &str, namespace: &str, name: &str, version: &Version, platform: &Platform| {
        PackageId::provider(&Address::new(host, namespace, name).ok()?, version, platform).ok()
    };
    match trail {
        [.., file] if file.starts_with(RULESET_PREFIX) => Some((trail.join("/").parse().ok()?, Form::Unpacked)),
        [host, namespace, name, file] => {
            let (_, version, platform) = parse_zip_name(file).filter(|(typed, ..)| *typed == name.to_lowercase())?;
            Some((provider(host, namespace, name, &version, &platform)?, Form::Zip(None)))
        }
        [host, namespace, name, version, platform] => {
            Some((provider(host, namespace, name, &version.parse().ok()?, &platform.parse().ok()?)?, Form::Unpacked))
        }
        _ => None,
    }
}

fn walk(path: &Path, trail: &mut Vec<String>, found: &mut BTreeMap<PackageId, Source>) -> Result<(), ImportError> {
    if let Some((id, form)) = classify(trail) {
        let wants_directory: bool = id.is_directory() && form == Form::Unpacked;
        // Keep a dangling link, so that the import can warn of it.
        let fits: bool = !path.exists() || path.is_dir() == wants_directory;
        // As for the clients, the unpacked form wins over a zip.
        if fits
            && found
                .get(&id)
                .is_none_or(|other| (other.form != Form::Unpacked && path.exists()) || !other.path.exists())
        {
            found.insert(id.clone(), Source { id, path: path.to_owned(), form });
        }
        return Ok(());
    }
    if trail.len() >= PACKAGE_DEPTH || !path.is_dir() {
        return Ok(());
    }
    let entries = path
        .read_dir()
        .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect::<std::io::Result<Vec<_>>>());
    let mut names: Vec<String> = match entries {
        Ok(names) => names.into_iter().filter_map(|name| name.into_string().ok()).collect(),
        Err(error) => return Err(ImportError::reading(path)(error)),
    };
    names.sort_unstable();
    for name in names.into_iter().filter(|name| name != "lost+found") {
        let child: PathBuf = path.join(&name);
        trail.push(name);
        if child.is_symlink() && classify(trail).is_none() {
            tracing::warn!("skipping the symlink {}: only a package itself may be a link", child.display());
        } else if let Err(error) = walk(&child, trail, found) {
            tracing::warn!("skipping a directory: {error}");
        }
        trail.pop();
    }
    Ok(())
}

fn scan(path: &Path, mut trail: Vec<String>) -> Result<Vec<Source>, ImportError> {
    let mut found: BTreeMap<PackageId, Source> = BTreeMap::new();
    walk(path, &mut trail, &mut found)?;
    Ok(found.into_values().collect())
}

/// Returns the packages in the cache, mirror or TFLint plugin directory at `root`. A missing directory has none.
pub fn scan_cache(root: &Path) -> Result<Vec<Source>, ImportError> {
    scan(root, Vec::new())
}

/// Like [`scan_cache`], but fails if `root` is not a readable directory.
pub fn scan_mirror(root: &Path) -> Result<Vec<Source>, ImportError> {
    root.read_dir().map_err(ImportError::reading(root))?;
    scan_cache(root)
}

/// The packages at `path`, which is the root of a layout or lies somewhere inside one.
fn scan_anywhere(path: &Path) -> Result<Vec<Source>, ImportError> {
    // Do not resolve the last component: in a working directory, it is a link to elsewhere.
    let absolute: PathBuf = match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => sys::files::resolve(&parent.join(".")).map(|parent| parent.join(name)),
        _ => sys::files::resolve(path),
    }
    .map_err(ImportError::reading(path))?;
    let names: Vec<String> = absolute.iter().skip(1).map(|name| name.to_string_lossy().into_owned()).collect();
    for depth in 0..=names.len().min(PACKAGE_DEPTH) {
        let trail: Vec<String> = names.iter().skip(names.len() - depth).cloned().collect();
        // Almost any directory name is a valid host name, so insist on one that looks like a host.
        if trail.first().is_none_or(|host| host.contains(['.', ':']) || host == "localhost") {
            let sources: Vec<Source> = scan(path, trail)?;
            if !sources.is_empty() {
                return Ok(sources);
            }
        }
    }
    Ok(Vec::new())
}

pub fn discover(path: &Path, naming: &Naming) -> Result<Vec<Source>, ImportError> {
    let metadata = path.metadata().map_err(ImportError::reading(path))?;
    if !metadata.is_file() && !metadata.is_dir() {
        return Err(ImportError::Unnamed("it is neither a file nor a directory; save the zip to a file first"));
    }
    let mut sources: Vec<Source> = scan_anywhere(path)?;
    let placed: Option<&PackageId> = sources.first().filter(|source| source.path == path).map(|source| &source.id);
    if metadata.is_file() || placed.is_some() || (sources.is_empty() && naming.given.is_some()) {
        return Ok(vec![name_one(path, metadata.is_file(), placed, naming)?]);
    }
    if naming.given.is_some() {
        return Err(ImportError::Unnamed(
            "--as names one package, and this is a mirror or cache; give one package's zip or directory",
        ));
    }
    let wanted: Option<String> = naming.platform.as_ref().map(Platform::to_string);
    let any: bool = !sources.is_empty();
    sources.retain(|source| {
        wanted.is_none() || source.id.platform().is_none_or(|platform| Some(platform) == wanted.as_deref())
    });
    match (sources.is_empty(), any) {
        (false, _) => Ok(sources),
        (true, true) => {
            Err(ImportError::Unnamed("it holds no package for that --platform; leave the flag out to import them all"))
        }
        (true, false) => Err(ImportError::Unnamed(
            "it holds no packages under HOST/NAMESPACE/TYPE; give loose zips by name, or name a provider's own \
             directory with --as NAMESPACE/TYPE@VERSION",
        )),
    }
}

/// Names a single package. `placed` is the id that its path inside a mirror or cache gives it, if any.
fn name_one(path: &Path, is_file: bool, placed: Option<&PackageId>, naming: &Naming) -> Result<Source, ImportError> {
    let file_name: String = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let given: Option<&Given> = naming.given.as_ref();
    if is_file && file_name.starts_with(RULESET_PREFIX) {
        if path.extension().is_some_and(|extension| extension == "zip") {
            return Err(ImportError::Unnamed(
                "this is a TFLint release; unzip it, and import the plugin with --as HOST/OWNER/REPO@VERSION",
            ));
        }
        let id: PackageId = match (given, placed) {
            (Some(given), _) => format!("{}/{file_name}", given.typed.replace('@', "/")).parse()?,
            (None, Some(placed)) => placed.clone(),
            (None, None) => file_name.parse()?,
        };
        return Ok(Source { id, path: path.to_owned(), form: Form::Unpacked });
    }

    let from_name: Option<(String, Version, Platform)> = parse_zip_name(&file_name).filter(|_| is_file);
    let unnamed = || {
        ImportError::Unnamed(
            "its name is not terraform-provider-TYPE_VERSION_OS_ARCH.zip; say what it is with --as NAMESPACE/TYPE@VERSION",
        )
    };
    let address: Address = match (given, placed, &from_name) {
        (Some(given), ..) => given.address.clone(),
        (None, Some(placed), _) => placed.address().parse()?,
        (None, None, Some((name, ..))) => {
            let address: Address = name.parse()?;
            tracing::info!("taking {} for {address}; use --as if it has another namespace or host", path.display());
            address
        }
        (None, None, None) => return Err(unnamed()),
    };
    let (named_version, named_platform) = from_name.map(|(_, version, platform)| (version, platform)).unzip();
    let version: Option<Version> = given.and_then(|given| given.version.clone()).or(named_version);
    let version: Version = version
        .or_else(|| placed?.version()?.parse().ok())
        .ok_or(ImportError::Unnamed("its name gives no version; add one, as in --as NAMESPACE/TYPE@VERSION"))?;
    let platform: Option<Platform> =
        naming.platform.clone().or(named_platform).or_else(|| placed?.platform()?.parse().ok());
    let id: PackageId = PackageId::provider(&address, &version, &platform.unwrap_or_else(Platform::native))?;
    Ok(Source { id, path: path.to_owned(), form: if is_file { Form::Zip(None) } else { Form::Unpacked } })
}
