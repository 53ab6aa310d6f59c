//! Config keys that make one loader stop, where it would otherwise start and answer wrongly.
//!
//! A key's value is a sentence that gives the cause, and that the loader cannot parse.

use narrowcast_arch::{Config, STOP_MARK};
use serde_json::{Map, Value};

use crate::outline::Outline;
use crate::rules::StopKey;
use crate::transformers::WEIGHTS_KEY;
use crate::{Cluster, Engine, Status};

impl Outline<'_> {
    /// Gives a config the keys that stop every engine that would misread this checkpoint. Later verdicts know of them.
    pub fn stop_misreaders(&mut self, config: &mut Map<String, Value>, cluster: Cluster) {
        for engine in Engine::ALL {
            // Even beside a rule that it stops at: a loader can skip a tensor before it gets to that.
            let findings = self.findings(engine, cluster);
            let Some(misreading) = findings.iter().find(|finding| finding.status == Status::Misreads) else { continue };
            let works = |stop: &&StopKey| stop.convention.is_none_or(|only| only == self.convention);
            let is_free = |stop: &&StopKey| self.model.config().get(stop.key).is_none_or(is_stop);
            let mut keys = engine.loader().stop_keys().iter().filter(works);
            let stop = keys.clone().find(is_free).or(keys.next()).expect("each engine has a key for any convention");
            let sentence =
                format!("{STOP_MARK}{}. Once that is mended, delete {} from config.json", misreading.reason, stop.key);
            let value = (stop.value)(sentence);
            match stop.section.and_then(|section| config.get_mut(section)).and_then(Value::as_object_mut) {
                Some(section) => section.insert(stop.key.into(), value),
                None => config.insert(stop.key.into(), value),
            };
        }
        self.stops = read(Config(config));
    }

    /// Judges it as if its config stopped no engine.
    pub fn forget_stops(&mut self) {
        self.stops.clear();
    }
}

/// The engines that a config stops, each with its key.
pub(crate) fn read(config: Config) -> Vec<(Engine, &'static str)> {
    let is_set = |stop: &&StopKey| {
        let section = stop.section.and_then(|section| config.section(section)).unwrap_or(config);
        section.get(stop.key).is_some_and(is_stop)
    };
    let key_of = |engine: Engine| Some((engine, engine.loader().stop_keys().iter().find(is_set)?.key));
    Engine::ALL.into_iter().filter_map(key_of).collect()
}

/// Takes out a source's, which were about other tensors.
pub fn remove(config: &mut Map<String, Value>) {
    // Even where it names a real file, that is not the output's.
    config.shift_remove(WEIGHTS_KEY);
    config.retain(|_, value| !is_stop(value));
    for section in config.values_mut().filter_map(Value::as_object_mut) {
        section.retain(|_, value| !is_stop(value));
    }
}

fn is_stop(value: &Value) -> bool {
    value.get("activation_scheme").unwrap_or(value).as_str().is_some_and(|text| text.starts_with(STOP_MARK))
}
