//! Files as a git revision has them. The repository's own index and work tree are not touched.

use std::ffi::OsStr;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;
use weir_input::repository::{Checkout, Options, Repository};

/// `wanted` is `REV` or `REV:PATH`, with the path from the current folder.
pub fn read(wanted: &str, options: &Options) -> Result<(TempDir, Repository)> {
    let (revision, path) = wanted.split_once(':').unwrap_or((wanted, "."));
    if revision.is_empty() || revision.starts_with('-') {
        bail!("`git:{wanted}` names no revision; write git:REV or git:REV:PATH");
    }
    let scratch = tempfile::tempdir().context("cannot make a temporary folder")?;
    let (root, list) = (scratch.path().join("tree"), scratch.path().join("list"));
    let git = |arguments: &[&OsStr], input: Stdio| {
        let mut command = Command::new("git");
        command.args(arguments).env("GIT_INDEX_FILE", scratch.path().join("index")).stdin(input);
        let output = command.output().context("cannot run git")?;
        if !output.status.success() {
            bail!("cannot read `git:{wanted}`: {}", String::from_utf8_lossy(&output.stderr).trim());
        }
        Ok(output.stdout)
    };
    let ask = |words: &[&str]| git(&Vec::from_iter(words.iter().map(OsStr::new)), Stdio::null());

    ask(&["read-tree", revision])?;
    let path = if path.is_empty() { "." } else { path };
    let own = format!(":(literal){path}");
    let held = ask(&["ls-files", "-z", "--full-name", "--", &own])?;
    if held.is_empty() {
        // A change may add the whole folder, but a slip of the hand looks the same.
        if !Path::new(path).exists() {
            bail!("there is no `{path}`, neither in {revision} nor here");
        }
        return Ok((scratch, Repository::default()));
    }
    // Links may lead to manifests elsewhere in the repository, and a renderer may open any file.
    let is_rendered =
        ["ustomization", "Chart.yaml"].iter().any(|it| String::from_utf8_lossy(&held).contains(it));
    let others: &[&str] = match is_rendered {
        true => &[":(top)"],
        false => &[":(top,icase)*.yaml", ":(top,icase)*.yml", ":(top,icase)*.json"],
    };
    let listed = ask(&[&["ls-files", "-z", "--", &own], others].concat())?;
    std::fs::write(&list, listed).context("cannot write to a temporary folder")?;
    let mut prefix = root.clone().into_os_string();
    prefix.push("/");
    let checkout = ["checkout-index", "-z", "--stdin", "--prefix"].map(OsStr::new);
    git(&[&checkout[..], &[prefix.as_os_str()]].concat(), File::open(&list)?.into())?;

    let folder = |flag| -> Result<PathBuf> {
        Ok(String::from_utf8_lossy(&ask(&["rev-parse", flag])?).trim_end_matches('\n').into())
    };
    let (top, here) = (folder("--show-toplevel")?, root.join(folder("--show-prefix")?));
    std::fs::create_dir_all(&here).context("cannot write to a temporary folder")?;

    // A submodule's files are in another repository. The work tree has them if its commit is the same.
    let staged = ask(&[&["ls-files", "-z", "--stage", "--", &own], others].concat())?;
    let staged = String::from_utf8_lossy(&staged);
    let links = staged.split('\0').filter_map(|it| it.strip_prefix("160000 ")?.split_once(" 0\t"));
    let mut moved = Vec::new();
    for (commit, module) in links {
        let is_same = match Path::new(module).join(".git").exists() {
            true => is_clean_at(module, commit),
            false => ask(&["rev-parse", &format!("HEAD:./{module}")])
                .is_ok_and(|it| it.trim_ascii() == commit.as_bytes()),
        };
        if is_same {
            let link = here.join(module);
            std::fs::remove_dir(&link)?;
            std::os::unix::fs::symlink(std::path::absolute(module)?, link)?;
        } else {
            moved.push((module, commit));
        }
    }

    let start =
        Path::new(path).strip_prefix(&top).map_or_else(|_| here.join(path), |rest| root.join(rest));
    let (root, start) = (root.canonicalize()?, start.canonicalize().unwrap_or(start));
    let checkout = Checkout { revision: revision.into(), copy: root, original: top };
    let mut repository = Repository::read(&[start], options, Some(&checkout))?;
    moved.into_iter().for_each(|(module, commit)| repository.leave_out_submodule(module, commit));
    Ok((scratch, repository))
}

/// Whether a repository's work tree is `commit`, with no change.
fn is_clean_at(folder: &str, commit: &str) -> bool {
    let status = ["--no-optional-locks", "-C", folder, "status", "--porcelain=v2", "--branch"];
    Command::new("git").args(status).output().is_ok_and(|output| {
        let said = String::from_utf8_lossy(&output.stdout);
        said.contains(&format!("# branch.oid {commit}"))
            && said.lines().all(|it| it.starts_with('#'))
    })
}
