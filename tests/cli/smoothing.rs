//! Each family's smoothing sites are whole: rescaling a producer and its declared consumers does not move the logits.

use narrowcast_arch::{Config, Family, Parameter, Producer, Role, TensorSpec};
use safetensors::Dtype;

use crate::support::{Model, Tensor, Work, count, distinct_cases, largest_difference};

/// Multiplies a weight, which may be part of a stack, by a factor for each row and column.
fn rescale(model: &mut Model, spec: &TensorSpec, factor: impl Fn(usize, usize) -> f32) {
    let columns = if spec.shape.len() == 2 { spec.shape[1] } else { 1 };
    if let Some(tensor) = model.tensors.get_mut(&spec.name) {
        return tensor.map(|at, value| value * factor(at / columns, at % columns));
    }
    let block = spec.name.split(".experts.").next().unwrap();
    let size = spec.shape[0] * columns;
    let expert = spec.site.expert.unwrap();
    let (stack, place) = match spec.role {
        Role::ExpertGateUp => ("experts.gate_up_proj", expert),
        Role::ExpertDown => ("output_linear.weight", expert),
        role => ("input_linear.weight", 2 * expert + usize::from(role == Role::ExpertUp)),
    };
    let own = |at: usize| match spec.role {
        Role::ExpertGateUp => factor(at % spec.shape[0], at / spec.shape[0]),
        _ => factor(at / columns, at % columns),
    };
    model
        .tensor(&format!("{block}.{stack}"))
        .map(|at, value| if at / size == place { value * own(at % size) } else { value });
}

#[test]
fn every_site_of_every_family_keeps_the_function() {
    let factor = |channel: usize| [0.5, 1.0, 4.0, 2.0, 0.25, 1.0, 2.0][channel % 7];
    for case in distinct_cases() {
        let mut model = Model::lively(&case).unstacked();
        model
            .tensors
            .values_mut()
            .filter(|tensor| tensor.dtype == Dtype::BF16)
            .for_each(|tensor| *tensor = Tensor::new(Dtype::F32, &tensor.shape, tensor.values()));
        let work = Work::with(&model);
        let settings = model.config.as_object().unwrap().clone();
        let family = Family::of(Config(&settings)).unwrap().unwrap();
        let architecture = family.architecture(Config(&settings)).unwrap();
        let (forward, _) = family.forward_settings(&architecture, Config(&settings)).unwrap();
        for spec in architecture.tensors().iter().filter(|spec| !spec.site.draft && !spec.optional) {
            for site in spec
                .site
                .layer
                .into_iter()
                .flat_map(|layer| architecture.layers[layer].smoothing_sites(architecture.hidden))
            {
                match site.producer {
                    Producer::Norm(norm) if spec.parameter == Parameter::Norm(norm) => {
                        let offset = forward.norm_offset(norm);
                        model.tensor(&spec.name).map(|at, value| (offset + value) / factor(at) - offset);
                    }
                    Producer::Rows(role) if spec.role == role => {
                        rescale(
                            &mut model,
                            spec,
                            |row, _| if site.channels.contains(&row) { factor(row).recip() } else { 1.0 },
                        );
                    }
                    _ if site.consumers.contains(&spec.role) && spec.parameter == Parameter::Weight => {
                        rescale(&mut model, spec, |_, column| factor(site.channels[column]));
                    }
                    _ => {}
                }
            }
        }
        model.save(&work.path("smoothed"));
        work.write_ids("ids.jsonl", &[40]);
        let [before, after] = ["source", "smoothed"].map(|model| work.logits(&format!("{model} --text ids.jsonl")));
        assert!(largest_difference(&before["logits.0"], &after["logits.0"]) < 1e-4, "{case}");
        let report = work.verify("source smoothed --text ids.jsonl");
        assert!(
            report["passed"] == true && count(&report["tensors"]["rescaled"]) > 0,
            "{case}: {:#}",
            report["failures"]
        );
    }
}
