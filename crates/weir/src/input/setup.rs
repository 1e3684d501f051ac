//! The flags and `.weir.yaml`, put together.

use std::path::{Path, PathBuf};

use anyhow::Result;
use weir_input::repository::{Options, PathPattern};
use weir_input::{Config, Omission, PolicyKinds, Problem};
use weir_model::Located;

use crate::args::{InputArgs, ReadingArgs};

/// All that the user has said about how to read the input.
pub struct Setup {
    pub options: Options,
    pub config: Config,
    pub overlays: Vec<String>,
    /// What the selectors of Cilium's policies call the cluster.
    pub cluster_name: String,
    pub kinds: PolicyKinds,
    accepted: Vec<(String, Option<PathPattern>)>,
}

impl Setup {
    pub fn of(input: &InputArgs, reading: &ReadingArgs) -> Result<Self> {
        Self::new(
            reading,
            &input.namespace,
            (&input.cilium_cluster_name, input.policy_kinds),
            &input.files,
        )
    }

    /// `.weir.yaml` is looked for from each of `paths`, and then from the current folder.
    pub fn new(
        args: &ReadingArgs,
        namespace: &str,
        (cluster_name, kinds): (&str, PolicyKinds),
        paths: &[PathBuf],
    ) -> Result<Self> {
        let here = Path::new(".");
        let starts = || paths.iter().map(PathBuf::as_path).chain([here]);
        let path = args.config.clone().or_else(|| starts().find_map(Config::find));
        let config = path.map(|it| Config::read(&it)).transpose()?.unwrap_or_default();
        let texts =
            |list: &[Located<String>]| Vec::from_iter(list.iter().map(|it| it.value.clone()));
        let from_file = |it: &Located<String>| {
            PathPattern::new(&it.value, &config.folder)
                .map_err(|problem| problem.at(it.location.clone()))
        };
        let exclude = args.exclude.iter().map(|it| PathPattern::new(it, here));
        let exclude =
            config.exclude.iter().map(from_file).chain(exclude).collect::<Result<_, _>>()?;
        let values = config.values.iter().map(|it| config.folder.join(&it.value));
        let options = Options {
            namespace: namespace.into(),
            exclude,
            variables: [&config.variables[..], &args.variables].concat(),
            values: values.chain(args.values.iter().cloned()).collect(),
            set: [texts(&config.set), args.set.clone()].concat(),
            api_versions: [texts(&config.api_versions), args.api_versions.clone()].concat(),
            release_name: args
                .release_name
                .clone()
                .or(config.release_name.clone().map(|it| it.value)),
            fetch: args.fetch,
            plugins: args.enable_plugins,
            keeps_json: false,
        };
        if let Some(path) = options.values.iter().find(|it| !it.is_file()) {
            let problem = Problem::new(format!("there is no file of values {}", path.display()));
            return Err(problem
                .help("name a file; a URL or a pipe cannot be read for each chart")
                .into());
        }
        let accepted = config.accept.iter().map(|it| (it.value.clone(), from_file(it).ok()));
        let flagged = args.accept.iter().map(|it| (it.clone(), PathPattern::new(it, here).ok()));
        let accepted = accepted.chain(flagged).filter(|it| !it.0.is_empty()).collect();
        let overlays = args.overlay.iter().filter(|it| !it.is_empty()).cloned().collect();
        Ok(Self { options, config, overlays, cluster_name: cluster_name.into(), kinds, accepted })
    }

    pub fn accepts(&self, omission: &Omission) -> bool {
        // A file of a git revision is named `REVISION:PATH`.
        let file = omission.location.file().map(|it| match Path::new(it).exists() {
            true => it,
            false => it.rsplit(':').next().unwrap_or(it),
        });
        self.accepted.iter().any(|(word, pattern)| {
            // A word such as `policy` is a cause, and not also every folder of that name.
            let pattern = pattern.as_ref().filter(|_| word.contains(['/', '.', '*']));
            word == "all"
                || word == omission.cause.name()
                || Path::new(&omission.subject).starts_with(word)
                || pattern.zip(file).is_some_and(|(pattern, file)| pattern.matches(Path::new(file)))
        })
    }
}
