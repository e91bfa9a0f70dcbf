"""XGBoost's, LightGBM's and CatBoost's names, beside ours. docs/porting.md prints these tables, and a test compares."""

import re
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

LIBRARIES = {"xgboost": "XGBoost", "lightgbm": "LightGBM", "catboost": "CatBoost"}


class Row(NamedTuple):
    """Names of the other libraries that share an answer.

    A library's names are parted by spaces, and the aliases of one name by bars. Where a configuration has several
    aliases, the library takes the first of them in this order.
    """

    ours: str  # what to write instead, or "" if there is nothing
    xgboost: str = ""
    lightgbm: str = ""
    catboost: str = ""
    note: str = ""
    is_needless: bool = False  # It tunes the library's own machinery, so `translate` drops it whatever its value.

    @property
    def own_name(self) -> str:
        """The name that `ours` begins with."""
        return re.split(r"\W", self.ours)[0]

    def alias_groups(self, library: str) -> list[list[str]]:
        return [group.split("|") for group in getattr(self, library).split()]

    def libraries_with(self, name: str) -> list[str]:
        return [library for library in LIBRARIES if any(name in group for group in self.alias_groups(library))]


Table = Sequence[Row]


def needless(xgboost: str = "", lightgbm: str = "", catboost: str = "", *, note: str) -> Row:
    return Row("", xgboost, lightgbm, catboost, note, is_needless=True)


PARAMETERS: Table = [
    Row("loss", "objective", "objective|app|loss|application|objective_type", "loss_function|objective"),
    Row("loss", "obj", "fobj", note="Your own is a subclass of `gpuboost.losses.Loss`, and not a function."),
    Row(
        "n_estimators",
        "num_boost_round|num_round|n_estimators",
        "num_iterations|n_iter|nrounds|max_iter|num_tree|num_round|num_trees|num_rounds|num_iteration|num_boost_round"
        "|n_estimators",
        "iterations|num_boost_round|n_estimators|num_trees",
    ),
    Row("learning_rate", "learning_rate|eta", "learning_rate|eta|shrinkage_rate", "learning_rate|eta"),
    Row("max_depth", "max_depth", "max_depth", "depth|max_depth"),
    Row(
        "max_leaf_nodes",
        "max_leaves",
        "num_leaves|max_leaf|num_leaf|max_leaves|max_leaf_nodes",
        "max_leaves|num_leaves",
    ),
    Row(
        "max_leaf_nodes",
        xgboost="grow_policy",
        catboost="grow_policy",
        note="With it trees grow best first, and without it by levels. They are never symmetric.",
    ),
    Row(
        "min_samples_leaf",
        lightgbm="min_data_in_leaf|min_data|min_samples_leaf|min_child_samples|min_data_per_leaf",
        catboost="min_data_in_leaf|min_child_samples",
    ),
    Row(
        "min_child_weight",
        "min_child_weight",
        "min_sum_hessian_in_leaf|min_hessian|min_sum_hessian|min_child_weight|min_sum_hessian_per_leaf",
    ),
    Row("min_split_gain", "min_split_loss|gamma", "min_gain_to_split|min_split_gain"),
    Row(
        "l2_regularization",
        "reg_lambda|lambda",
        "lambda_l2|lambda|reg_lambda|l2_regularization",
        "l2_leaf_reg|reg_lambda",
    ),
    Row("l1_regularization", "reg_alpha|alpha", "lambda_l1|reg_alpha|l1_regularization"),
    Row("max_delta_step", "max_delta_step", "max_delta_step|max_leaf_output|max_tree_output"),
    Row("max_delta_step", lightgbm="poisson_max_delta_step", note="It bounds Poisson's steps, and does not damp them."),
    Row("max_bins", "max_bin", "max_bin|max_bins", "border_count|max_bin"),
    Row("subsample", "subsample", "bagging_fraction|bagging|sub_row|subsample", "subsample"),
    Row("subsample", lightgbm="bagging_freq|subsample_freq", note="Below 1, rows are drawn anew in every round."),
    Row("bootstrap", catboost="bootstrap_type", note="Without it, `subsample` is Bernoulli sampling."),
    Row("max_features_per_tree", "colsample_bytree", "feature_fraction|sub_feature|colsample_bytree"),
    Row("max_features", "colsample_bynode", "feature_fraction_bynode|colsample_bynode|sub_feature_bynode"),
    Row("max_features", "colsample_bylevel", "", "rsm|colsample_bylevel", "It draws for each node, not each level."),
    Row("random_splits", lightgbm="extra_trees|extra_tree", note="`True` is 1, and `False` is 0."),
    Row("random_splits", catboost="random_strength random_score_type", note="It draws thresholds, and adds no noise."),
    Row(
        "init",
        "base_score boost_from_average",
        "boost_from_average",
        "boost_from_average",
        'The default starts from the best constant, as they do, and `"zero"` from a raw score of 0. For any other '
        "start, pass `offset` to `fit` and `predict`.",
    ),
    Row(
        "class_weight",
        "scale_pos_weight",
        "scale_pos_weight class_weight",
        "scale_pos_weight class_weights",
        "It is a dict by label, such as `{0: 1, 1: 5}`.",
    ),
    Row(
        "class_weight",
        lightgbm="is_unbalance|unbalance|unbalanced_sets",
        catboost="auto_class_weights",
        note='`"balanced"` gives all classes one total weight.',
    ),
    Row("quantile", "quantile_alpha", "alpha", note="The `alpha` of Huber's loss is `losses.Huber(delta)`."),
    Row("loss=losses.Huber(delta)", "huber_slope", "fair_c"),
    Row("loss=losses.Tweedie(power)", "tweedie_variance_power", "tweedie_variance_power"),
    Row("learning_rate", lightgbm="sigmoid", note="The logistic function has the slope 1."),
    Row(
        "categorical_features",
        "feature_types",
        "categorical_feature|cat_column|cat_feature|categorical_column|categorical_features",
        "cat_features",
        "Text and categorical columns need no listing.",
    ),
    Row("category_smoothing", lightgbm="cat_smooth"),
    Row("min_samples_group", lightgbm="min_data_per_group"),
    Row("max_label_pairs", catboost="max_ctr_complexity combinations_ctr"),
    Row(
        "monotonic_cst",
        "monotone_constraints",
        "monotone_constraints|mc|monotonic_cst|monotone_constraint",
        "monotone_constraints",
    ),
    Row("interaction_cst", "interaction_constraints", "interaction_constraints"),
    Row(
        "metrics",
        "eval_metric custom_metric|feval",
        "metric|metrics|metric_types feval",
        "eval_metric custom_metric custom_loss",
        "The first decides early stopping. A function takes `(y, prediction)` and returns a number.",
    ),
    Row('metrics=["ndcg@10"]', lightgbm="eval_at|map_at|ndcg_at|map_eval_at|ndcg_eval_at"),
    Row(
        "n_iter_no_change",
        "early_stopping_rounds",
        "early_stopping_round|early_stopping|n_iter_no_change|early_stopping_rounds",
        "early_stopping_rounds|od_wait",
        "A fit with `X_val` and `y_val` stops early, unless `early_stopping=False`.",
    ),
    Row("tol", lightgbm="early_stopping_min_delta"),
    Row("early_stopping", catboost="use_best_model od_type", note="A fit that stops early keeps its best round."),
    Row("validation_fraction", catboost="eval_fraction", note="It needs `early_stopping=True`."),
    Row("cv", "nfold folds", "nfold folds", "fold_count folds"),
    Row("callbacks", "callbacks", "callbacks", "callback", "Each takes `(n_rounds, metrics)`."),
    Row("checkpoint", "", "snapshot_freq|save_period", "save_snapshot snapshot_file snapshot_interval"),
    Row("random_state", "seed|random_state", "seed|random_seed|random_state", "random_seed|random_state"),
    Row("n_jobs", "nthread|n_jobs", "num_threads|n_jobs|nthread|nthreads|num_thread", "thread_count"),
    Row(
        "device",
        "device gpu_id",
        "device_type|device gpu_device_id",
        "task_type devices",
        'It is `"auto"`, `"cpu"`, `"cuda"` or `"cuda:1"`.',
    ),
    Row(
        "verbose",
        "verbosity silent verbose|verbose_eval",
        "verbosity|verbose silent verbose_eval",
        "verbose|verbose_eval silent logging_level",
        "`False` hides the progress bar, and `history_` has each round's metrics.",
    ),
    # What has no equivalent
    Row(
        "",
        "booster num_parallel_tree",
        "boosting|boost|boosting_type",
        "boosting_type",
        'Leave out "gbtree", "gbdt" and "Plain": boosting is always plain, without DART, GOSS or ordering. For a '
        "random forest use `ForestRegressor` or `ForestClassifier`.",
    ),
    Row(
        "",
        "rate_drop one_drop skip_drop sample_type normalize_type",
        "drop_rate|rate_drop max_drop skip_drop xgboost_dart_mode uniform_drop",
        "model_shrink_rate model_shrink_mode langevin diffusion_temperature posterior_sampling",
        "A finished tree is never dropped or shrunk. A lower `learning_rate` with more rounds regularises too.",
    ),
    Row(
        "",
        "sampling_method",
        "data_sample_strategy top_rate other_rate bagging_by_query "
        "pos_bagging_fraction|pos_bagging|pos_sub_row|pos_subsample "
        "neg_bagging_fraction|neg_bagging|neg_sub_row|neg_subsample",
        "bagging_temperature mvs_reg sampling_frequency sampling_unit",
        "Every row has the same chance to be drawn, which is `subsample`.",
    ),
    Row(
        "",
        "feature_weights",
        "feature_contri|fc|fp|feature_contrib|feature_penalty cegb_tradeoff cegb_penalty_split "
        "cegb_penalty_feature_lazy cegb_penalty_feature_coupled "
        "forcedsplits_filename|fs|forced_splits|forced_splits_file|forced_splits_filename",
        "feature_weights first_feature_use_penalties per_object_feature_penalties penalties_coefficient "
        "fixed_binary_splits score_function",
        "All columns compete for a split by its gain alone.",
    ),
    Row(
        "",
        "feature_selector top_k multi_strategy",
        "linear_tree|linear_trees linear_lambda path_smooth",
        "leaf_estimation_method leaf_estimation_iterations leaf_estimation_backtracking",
        "A leaf is one constant for one output, which `l2_regularization` shrinks.",
    ),
    Row(
        "",
        "max_cat_to_onehot max_cat_threshold",
        "max_cat_to_onehot max_cat_threshold cat_l2",
        "one_hot_max_size simple_ctr per_feature_ctr ctr_description ctr_leaf_count_limit ctr_history_unit "
        "ctr_target_border_count counter_calc_method store_all_simple_ctr final_ctr_computation_mode model_size_reg "
        "has_time fold_len_multiplier fold_permutation_block approx_on_full_history",
        "Labels are split and encoded by fixed rules, which `category_smoothing` and `min_samples_group` regularise.",
    ),
    Row(
        "",
        "missing",
        "use_missing zero_as_missing",
        "nan_mode",
        "NaN and None are missing, and each split learns their side. Replace any other marker by NaN.",
    ),
    Row(
        "",
        lightgbm="max_bin_by_feature forcedbins_filename",
        catboost="feature_border_type per_float_feature_quantization input_borders output_borders",
        note="All columns have `max_bins` quantile bins. For other edges, round the column first.",
    ),
    Row(
        "",
        lightgbm="monotone_constraints_method|mc_method|monotone_constraining_method "
        "monotone_penalty|mc_penalty|ms_penalty|monotone_splits_penalty",
        note='Monotone constraints work as the "basic" method does, without a penalty.',
    ),
    Row(
        "",
        "lambdarank_pair_method lambdarank_num_pair_per_sample lambdarank_unbiased lambdarank_bias_norm ndcg_exp_gain",
        "lambdarank_truncation_level label_gain lambdarank_position_bias_regularization",
        note="Ranking takes all pairs with a row in the first 30, the gain 2^grade − 1, and no position bias.",
    ),
    Row(
        "",
        "aft_loss_distribution aft_loss_distribution_scale",
        note="`BoostingSurvival` fits proportional hazards, and no accelerated failure times.",
    ),
    Row("", "", "reg_sqrt", "target_border", "The target is taken as it is. Transform it first."),
    Row(
        "",
        "process_type refresh_leaf",
        "task|task_type refit_decay_rate input_model|model_in|model_input",
        note="Fitted trees never change. `warm_start=True` adds to them.",
    ),
    Row(
        "",
        lightgbm="multi_error_top_k auc_mu_weights",
        catboost="od_pval best_model_min_trees",
        note="For other rules of stopping, give a function in `metrics` or `callbacks`.",
    ),
    Row(
        "",
        catboost="text_features embedding_features tokenizers dictionaries feature_calcers text_processing",
        note="A text is a label. Turn prose and embeddings into columns first, which may be sparse.",
    ),
    Row(
        "",
        lightgbm="config|config_file ignore_column|blacklist|ignore_feature weight_column|weight "
        "group_column|group|query|group_id|query_id|query_column",
        catboost="ignored_features column_description",
        note="No files are read, and all columns of `X` are used. Pass `sample_weight` and `qid` to `fit`.",
    ),
    # What need not be said
    needless(
        "num_class num_target num_feature enable_categorical use_label_encoder",
        "num_class|num_classes",
        "classes_count class_names allow_const_label",
        note="The classes, the outputs and the columns' kinds are read from the data.",
    ),
    needless(
        "tree_method updater|updater_seq predictor sketch_eps sparse_threshold max_cached_hist_node "
        "single_precision_histogram deterministic_histogram extmem_single_page debug_synchronize",
        "force_col_wise force_row_wise histogram_pool_size|hist_pool_size deterministic min_data_in_bin "
        "bin_construct_sample_cnt|subsample_for_bin is_enable_sparse|sparse|is_sparse|enable_sparse "
        "enable_bundle|bundle|is_enable_bundle feature_pre_filter use_quantized_grad num_grad_quant_bins "
        "quant_train_renew_leaf stochastic_rounding gpu_use_dp",
        "dev_efb_max_buckets dev_score_calc_obj_block_size sparse_features_conflict_fraction used_ram_limit "
        "gpu_ram_part pinned_memory_size gpu_cat_features_storage",
        note="Trees always grow from exact histograms, whose bins and memory need no tuning.",
    ),
    needless(
        "n_gpus fail_on_invalid_gpu_id use_rmm use_cuda_async_pool",
        "tree_learner|tree|tree_type|tree_learner_type top_k|topk num_machines|num_machine machines|nodes|workers "
        "machine_list_filename|mlist|machine_list|machine_list_file local_listen_port|port|local_port time_out "
        "pre_partition|is_pre_partition num_gpu gpu_platform_id gpu_device_id_list",
        "data_partition device_config",
        note="`device` chooses a GPU, and `gpuboost.dask.fit` trains on several, or on several machines.",
    ),
    needless(
        "seed_per_iteration",
        "bagging_seed|bagging_fraction_seed feature_fraction_seed extra_seed drop_seed objective_seed "
        "data_random_seed|data_seed",
        note="`random_state` decides every draw.",
    ),
    needless(
        "lambdarank_normalization lambdarank_score_normalization",
        "lambdarank_norm",
        note="Gradients are never normalised by query or by score, so a ranker may need more rounds.",
    ),
    needless(
        "disable_default_eval_metric maximize",
        "first_metric_only metric_freq|output_freq "
        "is_provide_training_metric|train_metric|training_metric|is_training_metric",
        "metric_period",
        note="`history_` has all metrics for every round. The first decides early stopping, whichever way is better.",
    ),
    needless(
        "importance_type",
        "importance_type saved_feature_importance_type",
        note="`feature_importances_` is the share of the total gain. For counts of splits, use `tree_table()`.",
    ),
    needless("validate_parameters", note="Parameters are always checked."),
    needless(
        lightgbm="data|train|train_data|data_filename|train_data_file "
        "valid|test|test_data|valid_data|test_data_file|valid_data_file|valid_filenames header|has_header "
        "label_column|label two_round|two_round_loading|use_two_round_loading precise_float_parser parser_config_file "
        "save_binary|is_save_binary|is_save_binary_file output_model|model_out|model_output "
        "output_result|name_pred|pred_name|predict_name|predict_result|prediction_name|prediction_result "
        "convert_model|convert_model_file convert_model_language",
        catboost="allow_writing_files train_dir name metadata",
        note="Data goes to `fit`, and only `save` and `checkpoint` write files.",
    ),
    needless(
        lightgbm="start_iteration_predict num_iteration_predict predict_disable_shape_check "
        "predict_raw_score|raw_score|predict_rawscore|is_predict_raw_score "
        "predict_leaf_index|leaf_index|is_predict_leaf_index predict_contrib|contrib|is_predict_contrib "
        "pred_early_stop pred_early_stop_freq pred_early_stop_margin",
        note="What is predicted depends on the method that you call, and on its arguments.",
    ),
]

FIT_ARGUMENTS: Table = [
    Row(
        "X_val",
        "eval_set evals",
        "eval_set eval_X valid_sets",
        "eval_set",
        "There is one validation set: `fit(X, y, X_val=X_val, y_val=y_val)`.",
    ),
    Row("y_val", lightgbm="eval_y"),
    Row("metrics", "eval_metric", "eval_metric"),
    Row("X", "dtrain data", "train_set data", "data"),
    Row("y", "label", "label", "label"),
    Row("sample_weight", "weight", "weight", "weight group_weight"),
    Row("sample_weight_val", "sample_weight_eval_set", "eval_sample_weight eval_class_weight"),
    Row("offset", "base_margin", "init_score", "baseline"),
    Row("offset_val", "base_margin_eval_set", "eval_init_score"),
    Row("qid", "group", "group", "group_id", "It has each row's query: `np.repeat(np.arange(len(sizes)), sizes)`."),
    Row("qid_val", "eval_group eval_qid", "eval_group", note="It has each validation row's query."),
    Row(
        "warm_start=True",
        "xgb_model",
        "init_model keep_training_booster",
        "init_model",
        "Then raise `n_estimators`, and fit again.",
    ),
    Row("", "", "", "pairs pairs_weight subgroup_id graph", "Ranking learns from grades of relevance and queries."),
    needless("feature_names", "feature_name", note="Columns have the names of a data frame or a dict."),
    needless(
        "evals_result",
        "eval_names valid_names",
        "plot plot_file log_cout log_cerr",
        note='`history_` has the parts "train" and "validation", and `gpuboost.plot.learning_curves` draws them.',
    ),
]

PREDICT_ARGUMENTS: Table = [
    Row("X", "data", "data", "data"),
    Row("offset", "base_margin"),
    Row(
        "n_estimators",
        "iteration_range ntree_limit",
        "num_iteration",
        "ntree_end",
        "It counts the first rounds to use. After early stopping the model has only those up to the best.",
    ),
    Row(
        "decision_function(X)",
        "output_margin",
        "raw_score",
        "prediction_type",
        "Probabilities come from `predict_proba(X)`.",
    ),
    Row("apply(X)", "pred_leaf", "pred_leaf"),
    Row("shap_values(X)", "pred_contribs approx_contribs", "pred_contrib", note="The bias is `expected_value_`."),
    Row("shap_interaction_values(X)", "pred_interactions"),
    Row("", "", "start_iteration", "ntree_start", "Rounds count from the first. Subtract two raw predictions."),
    needless(
        "validate_features strict_shape training",
        "validate_features data_has_header",
        note="Columns are always checked against those of the fit, and all trees predict.",
    ),
]

ATTRIBUTES: Table = [
    Row(
        "n_estimators_",
        "best_iteration best_ntree_limit num_boosted_rounds get_num_boosting_rounds",
        "best_iteration_ best_iteration n_iter_ current_iteration num_trees",
        "best_iteration_ get_best_iteration tree_count_",
        "It counts the rounds up to the best, so it is one above XGBoost's and CatBoost's `best_iteration`.",
    ),
    Row("best_score_", "best_score", "best_score", "get_best_score"),
    Row("history_", "evals_result evals_result_", "evals_result_", "evals_result_ get_evals_result"),
    Row(
        "feature_importances_",
        "get_score get_fscore",
        "feature_importance",
        "get_feature_importance",
        "It is each column's share of the total gain.",
    ),
    Row("feature_names_in_", "feature_names", "feature_name_ feature_name", "feature_names_"),
    Row("n_features_in_", "num_features", "n_features_ num_feature", "get_n_features_in"),
    Row("classes_", "n_classes_", "n_classes_", note="Take its length."),
    Row(
        "parameters_",
        "get_xgb_params save_config",
        "params",
        "get_all_params get_param learning_rate_ random_seed_",
        "It has the values that were used.",
    ),
    Row("loss", "objective", "objective_"),
    Row("set_params(...)", "set_param load_config", "reset_parameter"),
    Row("expected_value_", "intercept_", "", "get_scale_and_bias", "It is the mean raw score."),
    Row(
        "save(path)",
        "save_model save_raw",
        "save_model model_to_string",
        "save_model",
        "`to_lightgbm()`, `to_onnx()` and `to_treelite()` give other formats.",
    ),
    Row(
        "gpuboost.load(path)",
        "load_model",
        "model_from_string",
        "load_model",
        "It returns the fitted estimator, and reads only files that `save` wrote.",
    ),
    Row(
        "tree_table()",
        "trees_to_dataframe get_dump dump_model get_split_value_histogram",
        "trees_to_dataframe dump_model get_leaf_output get_split_value_histogram",
        "get_leaf_values get_leaf_weights get_tree_leaf_counts get_borders",
    ),
    Row("predict(X)", "inplace_predict"),
    Row("predict_proba(X)", catboost="predict_log_proba", note="Take its logarithm."),
    Row("staged_predict_proba(X)", catboost="staged_predict_log_proba", note="Take its logarithm."),
    Row("predict_interval(X)", catboost="virtual_ensembles_predict"),
    Row("apply(X)", catboost="calc_leaf_indexes iterate_leaf_indexes"),
    Row("partial_dependence(column)", catboost="plot_partial_dependence calc_feature_statistics"),
    Row("score(X, y)", "eval eval_set", "eval eval_train eval_valid", "eval_metrics"),
    Row("warm_start=True", "update boost", "update", note="Then raise `n_estimators`, and fit again."),
    Row("gpuboost.BoostingRegressorCV", catboost="grid_search randomized_search", note="Or `BoostingClassifierCV`."),
    Row("gpuboost.plot.tree(model)", catboost="plot_tree"),
    Row(
        "",
        "get_booster",
        "booster_",
        note="The estimator itself predicts, saves and explains. `to_lightgbm()` gives a `lightgbm.Booster` for tools "
        "that need one.",
    ),
    Row(
        "",
        lightgbm="refit rollback_one_iter set_leaf_output shuffle_models",
        catboost="shrink set_leaf_values set_scale_and_bias",
        note="Fitted trees never change. `predict(X, n_estimators=k)` uses the first rounds.",
    ),
    Row("", "coef_", note="There are no linear models. `coordinate_functions()` takes an additive one apart."),
]

MODULE_NAMES: Table = [
    Row("BoostingRegressor", "XGBRegressor XGBModel", "LGBMRegressor LGBMModel", "CatBoostRegressor CatBoost"),
    Row("BoostingClassifier", "XGBClassifier", "LGBMClassifier", "CatBoostClassifier"),
    Row("BoostingRanker", "XGBRanker", "LGBMRanker", "CatBoostRanker"),
    Row("ForestRegressor", "XGBRFRegressor"),
    Row("ForestClassifier", "XGBRFClassifier"),
    Row(
        "BoostingRegressor(...).fit(X, y)",
        "train",
        "train",
        "train",
        "Or `BoostingClassifier`, `BoostingRanker` or `BoostingSurvival`. `gpuboost.translate` converts parameters. "
        "Where a booster's `predict` gives probabilities, call `predict_proba`.",
    ),
    Row("BoostingRegressorCV", "cv", "cv CVBooster", "cv", "Or `BoostingClassifierCV`. Read `cv_curves_`."),
    Row(
        "fit(X, y)",
        "DMatrix QuantileDMatrix",
        "Dataset",
        "Pool FeaturesData",
        "Estimators take arrays, data frames and sparse matrices as they are.",
    ),
    Row("fit_batches(batches)", "DataIter ExtMemQuantileDMatrix", "Sequence"),
    Row("gpuboost.load(path)", "Booster", "Booster", note="A fitted estimator is the model."),
    Row(
        "gpuboost.dask.fit(estimator, X, y)",
        "DaskXGBRegressor DaskXGBClassifier DaskDMatrix RabitTracker collective",
        "DaskLGBMRegressor DaskLGBMClassifier",
    ),
    Row(
        "n_iter_no_change",
        "EarlyStopping",
        "early_stopping EarlyStopException",
        note="It is a parameter of the estimators. A fit with `X_val` and `y_val` stops early, but after "
        "`gpuboost.translate` only if its dict had `early_stopping_rounds`.",
    ),
    Row(
        "history_",
        "EvaluationMonitor",
        "log_evaluation record_evaluation",
        note="It is an attribute of the fitted estimators. `verbose=True` shows a progress bar.",
    ),
    Row("checkpoint", "TrainingCheckPoint", note="It is a parameter of the estimators."),
    Row("callbacks", "callback TrainingCallback", "callback", note="It is a parameter of the estimators."),
    Row("warm_start=True", "LearningRateScheduler", "reset_parameter", note="Parameters may change between fits."),
    Row("gpuboost.plot.importance(model)", "plot_importance", "plot_importance"),
    Row("gpuboost.plot.tree(model)", "plot_tree to_graphviz", "plot_tree create_tree_digraph"),
    Row("gpuboost.plot.learning_curves(model)", lightgbm="plot_metric"),
    needless(
        "set_config get_config config_context",
        "register_logger",
        note="There are no global settings. `verbose`, `device` and `n_jobs` are parameters of each estimator.",
    ),
]

FOR_CLASSIFIER = "It is the loss of `BoostingClassifier`."
BY_TRANSLATE = "`gpuboost.translate` gives a loss object that is the same as theirs."

LOSSES: Table = [
    Row(
        '"squared_error"',
        "reg:squarederror|reg:linear",
        "regression|regression_l2|l2|mean_squared_error|mse|l2_root|root_mean_squared_error|rmse",
        "RMSE MultiRMSE",
        "It is the default loss of `BoostingRegressor`.",
    ),
    Row('"absolute_error"', "reg:absoluteerror", "regression_l1|l1|mean_absolute_error|mae", "MAE"),
    Row('"quantile"', "reg:quantileerror", "quantile", "Quantile MultiQuantile", "The levels go in `quantile`."),
    Row("losses.Huber(delta)", "reg:pseudohubererror", "huber fair", "Huber LogCosh", f"Or {BY_TRANSLATE}"),
    Row('"poisson"', "count:poisson", "poisson", "Poisson"),
    Row('"gamma"', "reg:gamma", "gamma"),
    Row("losses.Tweedie(power)", "reg:tweedie", "tweedie", "Tweedie"),
    Row('"normal"', catboost="RMSEWithUncertainty"),
    Row(
        '"log_loss"',
        "binary:logistic binary:logitraw multi:softprob|multi:softmax",
        "binary multiclass|softmax",
        "Logloss MultiClass MultiLogloss",
        FOR_CLASSIFIER,
    ),
    Row(
        '"log_loss"',
        "reg:logistic",
        "cross_entropy|xentropy",
        "CrossEntropy",
        f"{FOR_CLASSIFIER} For a regressor of shares from 0 to 1, {BY_TRANSLATE}",
    ),
    Row("losses.Focal(gamma)", catboost="Focal"),
    Row('"lambdarank"', "rank:ndcg", "lambdarank", "LambdaMart", "It is the loss of `BoostingRanker`."),
    Row(
        '"cox"',
        "survival:cox",
        catboost="Cox",
        note="It is the loss of `BoostingSurvival`, where `event` marks censoring, and not the time's sign.",
    ),
    Row(
        "",
        "rank:pairwise rank:map",
        "rank_xendcg|xendcg|xe_ndcg|xe_ndcg_mart|xendcg_mart",
        "YetiRank YetiRankPairwise PairLogit QueryRMSE QuerySoftMax",
        '`BoostingRanker` has only `"lambdarank"`, which climbs the NDCG.',
    ),
    Row("", "survival:aft", "", "SurvivalAft", '`BoostingSurvival` has only `"cox"`.'),
    Row(
        "",
        "binary:hinge",
        "multiclassova|multiclass_ova|ova|ovr",
        "MultiClassOneVsAll",
        'Classifiers give probabilities that sum to 1. Use `"log_loss"`.',
    ),
    Row("", "reg:squaredlogerror", note='Fit `"squared_error"` to `log1p(y)`.'),
    Row(
        "",
        lightgbm="mape|mean_absolute_percentage_error",
        catboost="MAPE",
        note='Fit `"absolute_error"` with the weights `1 / maximum(abs(y), 1)`.',
    ),
    Row(
        "",
        lightgbm="cross_entropy_lambda|xentlambda custom|none|null|na",
        catboost="Expectile Lq",
        note="For a loss of your own, subclass `gpuboost.losses.Loss`. A function cannot be compiled into the kernels.",
    ),
]

METRICS: Table = [
    Row(
        '"loss"',
        "logloss mlogloss quantile mphe poisson-nloglik gamma-nloglik gamma-deviance tweedie-nloglik cox-nloglik",
        "binary_logloss|binary multi_logloss|multiclass|softmax cross_entropy|xentropy kullback_leibler|kldiv quantile "
        "huber fair poisson gamma gamma_deviance tweedie",
        "Logloss MultiClass CrossEntropy Quantile Huber Poisson Tweedie",
        "It is the loss that the fit minimises.",
    ),
    Row('"rmse"', "rmse", "rmse|root_mean_squared_error|l2_root", "RMSE"),
    Row('"mean_squared_error"', lightgbm="l2|mean_squared_error|mse|regression_l2|regression"),
    Row('"mae"', "mae", "l1|mean_absolute_error|mae|regression_l1", "MAE"),
    Row('"r2"', "", "r2", "R2"),
    Row('"neg_mean_absolute_percentage_error"', "mape", "mape|mean_absolute_percentage_error", "MAPE"),
    Row('"neg_root_mean_squared_log_error"', "rmsle", "", "MSLE"),
    Row('"accuracy"', "error merror", "binary_error multi_error", "Accuracy", "It is 1 less the error."),
    Row('"auc"', "auc", "auc", "AUC"),
    Row('"average_precision"', "aucpr", "average_precision", "PRAUC"),
    Row('"f1"', catboost="F1 TotalF1"),
    Row(
        '"ndcg"',
        "ndcg",
        "ndcg|lambdarank",
        "NDCG",
        'A cutoff is written `"ndcg@10"`. XGBoost\'s plain one is `"ndcg@32"`.',
    ),
    Row('"map"', "map", "map|mean_average_precision", "MAP", 'XGBoost\'s plain one is `"map@32"`.'),
    Row(
        "",
        "pre ams aft-nloglik interval-regression-accuracy",
        "auc_mu cross_entropy_lambda|xentlambda",
        note="A metric may also be a function `(y, prediction)`, or a scorer of scikit-learn.",
    ),
]

# Why an estimator may lack one of our own names.
NOT_EVERYWHERE = {
    "X_val y_val sample_weight_val offset_val": "A search validates on its folds, and a forest on its out-of-bag rows.",
    "offset": "`offset_column` names a column of `X` that is added to a boosted model's raw score.",
    "qid qid_val": "Queries are for `BoostingRanker`.",
    "cv param_grid": "It belongs to the searches, `BoostingRegressorCV` and `BoostingClassifierCV`.",
    "class_weight classes_ predict_proba staged_predict_proba": "Only classifiers have classes.",
    "decision_function": "Outside boosted classifiers, `predict` gives the raw score, or under a log link its `exp`.",
    "quantile predict_interval": "Only regressors predict quantiles and intervals.",
    "max_samples oob_score_ oob_prediction_": "It belongs to the forests. Boosting has `subsample` and `best_score_`.",
    "subsample max_features_per_tree": "A forest has `max_samples` and `bootstrap` for rows, and `max_features`.",
    "loss learning_rate l2_regularization l1_regularization max_delta_step min_child_weight": (
        "A forest's leaves are plain means, which `min_samples_leaf` regularises."
    ),
    "warm_start checkpoint": "A forest is grown in one go. A larger `n_estimators` begins with the same trees.",
    "metrics n_iter_no_change early_stopping history_ best_score_": "A forest has `oob_score_`, and never stops early.",
}
# Why no estimator has one of the names of scikit-learn's forests.
NOWHERE = {
    "oob_score oob_decision_function_": "A forest always has `oob_score_`, and its predictions in `oob_prediction_`.",
    "criterion": "A forest splits by the squared error, or by Gini's impurity. Boosting has `loss`.",
    "min_samples_split": "Write `min_samples_leaf`. With about half the value, the same small nodes stay whole.",
    "min_impurity_decrease": (
        "Write `min_split_gain`, which is a sum over rows. For a regression, multiply the value by their number."
    ),
    "ccp_alpha": "No tree is pruned by its cost. Limit the trees with `min_split_gain` or `max_leaf_nodes`.",
    "estimators_ estimator_ estimators_samples_ decision_path": (
        "The trees are no estimators. `tree_table()` lists their nodes, and `apply(X)` gives each row's leaves."
    ),
}


class ForeignValue(NamedTuple):
    """A value that another library takes for one of our own parameters, and we do not."""

    parameter: str
    example: str
    matches: Callable[[Any], bool]
    advice: str


def integers(test: Callable[[int], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, Integral) and not isinstance(value, bool) and test(int(value))


def texts(pattern: str) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, str) and re.fullmatch(pattern, value, re.DOTALL) is not None


VALUES = [
    ForeignValue("max_depth", "-1", integers(lambda depth: depth <= 0), "Write `None` for no limit."),
    ForeignValue("max_leaf_nodes", "0", integers(lambda leaves: leaves <= 0), "Write `None` for no limit."),
    ForeignValue(
        "max_delta_step", "0", lambda step: isinstance(step, int | float) and step <= 0, "Write `None` for no bound."
    ),
    ForeignValue("max_bins", "256", integers(lambda bins: bins > 255), "Write 255, which is the most."),
    ForeignValue("min_samples_leaf", "0", integers(lambda rows: rows == 0), "Write 1, since a leaf always has a row."),
    ForeignValue(
        "min_samples_leaf",
        "0.01",
        lambda share: isinstance(share, float) and 0 < share < 1,
        "Write a count of rows. A forest takes a share as `min_weight_fraction_leaf`.",
    ),
    ForeignValue(
        "early_stopping",
        "50",
        integers(lambda rounds: rounds > 1),
        "The rounds to wait go in `n_iter_no_change`. Write `True` here only to hold out rows.",
    ),
    ForeignValue("categorical_features", '"auto"', texts("auto"), 'Write `"from_dtype"`.'),
    ForeignValue("monotonic_cst", '"(1,0,-1)"', texts(".*"), "Write a list such as `[1, 0, -1]`, or a dict by column."),
    ForeignValue("interaction_cst", '"[[0,1],[2]]"', texts(".*"), "Write the lists themselves, and not as text."),
    ForeignValue("device", '"gpu"', texts("(?i)gpu.*"), 'Write `"cuda"`, or `"auto"` to use a GPU if one works.'),
    ForeignValue("n_jobs", "0", integers(lambda threads: threads == 0), "Write `None` for the default threads."),
    ForeignValue("verbose", "-1", integers(lambda level: level < 0), "Write `False` for silence."),
    ForeignValue(
        "verbose",
        "100",
        integers(lambda level: level > 1),
        "Write `True` for a progress bar. In boosting, `history_` has each round's metrics.",
    ),
]
