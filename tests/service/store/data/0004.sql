BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0004');
CREATE TABLE attempts (
	id TEXT NOT NULL,
	problem_id TEXT NOT NULL,
	problem TEXT NOT NULL,
	digest TEXT NOT NULL,
	options TEXT NOT NULL,
	variant TEXT NOT NULL,
	licence TEXT,
	parent TEXT,
	run TEXT,
	batch TEXT,
	verifies TEXT,
	submitter TEXT NOT NULL,
	created_at DOUBLE NOT NULL,
	finished_at DOUBLE,
	status TEXT,
	code TEXT,
	hardware TEXT,
	time_us DOUBLE,
	ratio DOUBLE,
	low DOUBLE,
	high DOUBLE,
	evidence TEXT,
	board TEXT,
	held BOOLEAN,
	held_reason TEXT, checker_version INTEGER, device_time_us DOUBLE, device_ratio DOUBLE, device_low DOUBLE, device_high DOUBLE, shares TEXT, doubt TEXT, weak_problem BOOLEAN DEFAULT 0 NOT NULL,
	CONSTRAINT pk_attempts PRIMARY KEY (id),
	CONSTRAINT fk_attempts_board FOREIGN KEY(board) REFERENCES boards (id),
	CONSTRAINT fk_attempts_digest FOREIGN KEY(digest) REFERENCES sources (digest),
	CONSTRAINT fk_attempts_parent FOREIGN KEY(parent) REFERENCES attempts (id) ON DELETE SET NULL,
	CONSTRAINT fk_attempts_problem_id FOREIGN KEY(problem_id) REFERENCES problems (id),
	CONSTRAINT fk_attempts_run FOREIGN KEY(run) REFERENCES runs (id),
	CONSTRAINT fk_attempts_verifies FOREIGN KEY(verifies) REFERENCES attempts (id) ON DELETE SET NULL
);
INSERT INTO "attempts" VALUES('1map2by5911rbfz8','0eedfd7d2fe71191c559','relu','06b49a940ccb6c57ee58998528c66a2ecec1521b6e048275e4184786769d5316','{}','','MIT',NULL,NULL,NULL,NULL,'owner',1.79818449936995530128e+09,1.79818449940938091275e+09,'correct',NULL,'NVIDIA H100 80GB',10.0,3.0,2.94,3.06,'verified','496773e561cd496328c0',NULL,NULL,1,NULL,NULL,NULL,NULL,NULL,NULL,0);
INSERT INTO "attempts" VALUES('1map2by6p8vwe9my','0eedfd7d2fe71191c559','relu','06b49a940ccb6c57ee58998528c66a2ecec1521b6e048275e4184786769d5316','{"device":"cuda"}','','MIT',NULL,NULL,NULL,'1map2by5911rbfz8','owner',1.79818449941422128682e+09,1.79818449941694808013e+09,'correct',NULL,'NVIDIA H100 80GB',10.0,3.0,2.94,3.06,'reproducible',NULL,1,'It is correct again, at 3.00x (2.94 to 3.06), against 3.00x before.',1,NULL,NULL,NULL,NULL,NULL,NULL,0);
INSERT INTO "attempts" VALUES('1map2byara8x1qht','477ed8dbbaf5dd03fcc2','relu','d74ff0ee8da3b9806b18c877dbf29bbde50b5bd8e4dad7a3a725000feb82e8f1','{}','',NULL,NULL,'1map2by9x95s773s',NULL,NULL,'owner',1.79818449954428625104e+09,1.79818449955885052682e+09,'incorrect','mismatch',NULL,NULL,NULL,NULL,NULL,'reported',NULL,NULL,NULL,1,NULL,NULL,NULL,NULL,NULL,NULL,0);
INSERT INTO "attempts" VALUES('1map2bybkqphshka','0eedfd7d2fe71191c559','relu','aeeda31db0ada43d344c849934a908dd3335b9fdca46bfc3e285e7a7cce2dfe0','{}','',NULL,NULL,NULL,NULL,NULL,'owner',1.79818449957157778735e+09,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0);
CREATE TABLE audits (
	id TEXT NOT NULL,
	problem_id TEXT NOT NULL,
	problem_digest TEXT NOT NULL,
	options TEXT NOT NULL,
	report TEXT,
	created_at DOUBLE NOT NULL,
	CONSTRAINT pk_audits PRIMARY KEY (id),
	CONSTRAINT fk_audits_problem_id FOREIGN KEY(problem_id) REFERENCES problems (id)
);
INSERT INTO "audits" VALUES('52f936550aaa6b38f264','0eedfd7d2fe71191c559','a7c51fa9e206f34eb7a1bfbd68ba7fddbbec75248ff2fb85aae9a4e0a783ef51','{"device":"cuda"}',NULL,1.79818449957828402517e+09);
CREATE TABLE blob_claims (
	blob TEXT NOT NULL,
	owner TEXT NOT NULL,
	until DOUBLE NOT NULL,
	CONSTRAINT pk_blob_claims PRIMARY KEY (blob, owner)
);
CREATE TABLE blob_folder (
	id TEXT NOT NULL,
	CONSTRAINT pk_blob_folder PRIMARY KEY (id)
);
INSERT INTO "blob_folder" VALUES('fa9e4152a96b');
CREATE TABLE boards (
	id TEXT NOT NULL,
	problem_digest TEXT NOT NULL,
	hardware TEXT NOT NULL,
	variant TEXT NOT NULL, checker_version INTEGER DEFAULT '1' NOT NULL,
	CONSTRAINT pk_boards PRIMARY KEY (id)
);
INSERT INTO "boards" VALUES('496773e561cd496328c0','a7c51fa9e206f34eb7a1bfbd68ba7fddbbec75248ff2fb85aae9a4e0a783ef51','NVIDIA H100 80GB','',1);
CREATE TABLE idempotency_keys (
	submitter TEXT NOT NULL,
	"key" TEXT NOT NULL,
	request TEXT NOT NULL,
	target TEXT NOT NULL,
	CONSTRAINT pk_idempotency_keys PRIMARY KEY (submitter, "key")
);
INSERT INTO "idempotency_keys" VALUES('owner','key','044eb8e7fc9a2b2fd8d46fbd7c307c53d6c480043290d4c12067773489011187','1map2bybkqphshka');
CREATE TABLE jobs (
	id TEXT NOT NULL,
	kind TEXT NOT NULL,
	state TEXT NOT NULL,
	pool TEXT NOT NULL,
	lane TEXT NOT NULL,
	hardware TEXT,
	submitter TEXT NOT NULL,
	rank INTEGER NOT NULL,
	turn BIGINT NOT NULL,
	not_before DOUBLE NOT NULL,
	losses INTEGER NOT NULL,
	retries INTEGER NOT NULL,
	stage TEXT,
	worker TEXT,
	lease TEXT,
	lease_until DOUBLE, fingerprint TEXT,
	CONSTRAINT pk_jobs PRIMARY KEY (id)
);
INSERT INTO "jobs" VALUES('1map2bybkqphshka','attempt','queued','','cuda',NULL,'owner',0,1,0.0,0,0,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "jobs" VALUES('52f936550aaa6b38f264','audit','queued','','cuda','NVIDIA H100 80GB','owner',-101,1,0.0,0,0,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE labels (
	attempt TEXT NOT NULL,
	"key" TEXT NOT NULL,
	value TEXT NOT NULL,
	CONSTRAINT pk_labels PRIMARY KEY (attempt, "key"),
	CONSTRAINT fk_labels_attempt FOREIGN KEY(attempt) REFERENCES attempts (id) ON DELETE CASCADE
);
INSERT INTO "labels" VALUES('1map2by5911rbfz8','step','1');
CREATE TABLE plan_trials (
	study TEXT NOT NULL,
	position INTEGER NOT NULL,
	trial TEXT NOT NULL,
	CONSTRAINT pk_plan_trials PRIMARY KEY (study, position),
	CONSTRAINT fk_plan_trials_study FOREIGN KEY(study) REFERENCES studies (id) ON DELETE CASCADE
);
CREATE TABLE problem_blobs (
	digest TEXT NOT NULL,
	path TEXT NOT NULL,
	blob TEXT NOT NULL,
	size BIGINT NOT NULL,
	CONSTRAINT pk_problem_blobs PRIMARY KEY (digest, path),
	CONSTRAINT fk_problem_blobs_digest FOREIGN KEY(digest) REFERENCES problem_contents (digest)
);
CREATE TABLE problem_contents (
	digest TEXT NOT NULL,
	format TEXT NOT NULL,
	entry TEXT NOT NULL,
	summary TEXT NOT NULL, data_bytes BIGINT DEFAULT '0' NOT NULL,
	CONSTRAINT pk_problem_contents PRIMARY KEY (digest)
);
INSERT INTO "problem_contents" VALUES('a7c51fa9e206f34eb7a1bfbd68ba7fddbbec75248ff2fb85aae9a4e0a783ef51','kernelbench','problem.py','',0);
CREATE TABLE problem_owners (
	problem_id TEXT NOT NULL,
	owner TEXT NOT NULL,
	CONSTRAINT pk_problem_owners PRIMARY KEY (problem_id, owner),
	CONSTRAINT fk_problem_owners_problem_id FOREIGN KEY(problem_id) REFERENCES problems (id) ON DELETE CASCADE
);
INSERT INTO "problem_owners" VALUES('0eedfd7d2fe71191c559','owner');
INSERT INTO "problem_owners" VALUES('477ed8dbbaf5dd03fcc2','owner');
CREATE TABLE problem_sources (
	digest TEXT NOT NULL,
	path TEXT NOT NULL,
	content BLOB NOT NULL,
	CONSTRAINT pk_problem_sources PRIMARY KEY (digest, path),
	CONSTRAINT fk_problem_sources_digest FOREIGN KEY(digest) REFERENCES problem_contents (digest)
);
INSERT INTO "problem_sources" VALUES('a7c51fa9e206f34eb7a1bfbd68ba7fddbbec75248ff2fb85aae9a4e0a783ef51','problem.py',X'696D706F727420746F7263680A0A0A636C617373204D6F64656C28746F7263682E6E6E2E4D6F64756C65293A0A2020202064656620666F72776172642873656C662C2078293A0A202020202020202072657475726E20746F7263682E72656C75287829202B20310A0A0A646566206765745F696E7075747328293A0A2020202072657475726E205B746F7263682E72616E646E2833322C203332295D0A0A0A646566206765745F696E69745F696E7075747328293A0A2020202072657475726E205B5D0A');
CREATE TABLE problems (
	id TEXT NOT NULL,
	name TEXT NOT NULL,
	version INTEGER,
	digest TEXT NOT NULL,
	created_at DOUBLE NOT NULL,
	CONSTRAINT pk_problems PRIMARY KEY (id),
	CONSTRAINT fk_problems_digest FOREIGN KEY(digest) REFERENCES problem_contents (digest),
	CONSTRAINT uq_problems_name UNIQUE (name, version)
);
INSERT INTO "problems" VALUES('0eedfd7d2fe71191c559','relu',1,'a7c51fa9e206f34eb7a1bfbd68ba7fddbbec75248ff2fb85aae9a4e0a783ef51',1.7981844993475694656e+09);
INSERT INTO "problems" VALUES('477ed8dbbaf5dd03fcc2','relu',NULL,'a7c51fa9e206f34eb7a1bfbd68ba7fddbbec75248ff2fb85aae9a4e0a783ef51',1.79818449951338648791e+09);
CREATE TABLE proposals (
	run TEXT NOT NULL,
	number INTEGER NOT NULL,
	attempt TEXT,
	tokens BIGINT NOT NULL,
	cost DOUBLE,
	outline TEXT NOT NULL,
	texts TEXT NOT NULL,
	CONSTRAINT pk_proposals PRIMARY KEY (run, number),
	CONSTRAINT fk_proposals_attempt FOREIGN KEY(attempt) REFERENCES attempts (id) ON DELETE SET NULL,
	CONSTRAINT fk_proposals_run FOREIGN KEY(run) REFERENCES runs (id) ON DELETE CASCADE
);
INSERT INTO "proposals" VALUES('1map2by9x95s773s',1,'1map2byara8x1qht',0,NULL,'{"number": 1, "origin": "model", "label": "first", "parent": null, "skipped": null, "input_tokens": 0, "output_tokens": 0, "cost": null, "seconds": 0.0}','{"source": "pass", "prompt": "A prompt.", "reply": "A reply."}');
CREATE TABLE reservations (
	run TEXT NOT NULL,
	ticket TEXT NOT NULL,
	content TEXT NOT NULL,
	CONSTRAINT pk_reservations PRIMARY KEY (run, ticket),
	CONSTRAINT fk_reservations_run FOREIGN KEY(run) REFERENCES runs (id) ON DELETE CASCADE
);
CREATE TABLE runs (
	id TEXT NOT NULL,
	problem_id TEXT NOT NULL,
	hardware TEXT NOT NULL,
	submitter TEXT NOT NULL,
	hosted BOOLEAN NOT NULL,
	stop_requested BOOLEAN NOT NULL,
	created_at DOUBLE NOT NULL,
	seen_at DOUBLE NOT NULL,
	finished_at DOUBLE,
	outcome TEXT,
	settings TEXT NOT NULL,
	study TEXT,
	CONSTRAINT pk_runs PRIMARY KEY (id),
	CONSTRAINT fk_runs_problem_id FOREIGN KEY(problem_id) REFERENCES problems (id)
);
INSERT INTO "runs" VALUES('1map2by9x95s773s','477ed8dbbaf5dd03fcc2','NVIDIA H100 80GB','owner',0,0,1.79818449951770544048e+09,1.79818449951770544048e+09,1.79818449956316089629e+09,'{"ending":"attempts","message":"No gain found.","best":null,"seconds":0.0}','{"options":{"rng":null,"tolerances":{},"allow_tf32":null,"precision":null,"sizes":{},"backward":false,"candidate_class":"ModelNew","device":"auto","timeout":180.0,"seed":null,"baselines":["eager","compile"],"build":"fast","stop_after":null,"require_custom_kernel":false,"sanitize":false,"counters":false},"model":null,"backend":null,"start_from":null,"attempts":null,"seconds":null,"tokens":null,"dollars":null,"target":null,"plateau":null,"parallel":3,"beam":3,"repairs":2,"input_price":null,"output_price":null,"reply_tokens":16000,"reply_tokens_field":null,"prompt_tokens":24000,"reply_seconds":900.0,"temperature":null,"effort":null}',NULL);
CREATE TABLE sources (
	digest TEXT NOT NULL,
	content BLOB NOT NULL,
	CONSTRAINT pk_sources PRIMARY KEY (digest)
);
INSERT INTO "sources" VALUES('06b49a940ccb6c57ee58998528c66a2ecec1521b6e048275e4184786769d5316',X'5F5F7368617265645F5F20666C6F61742074696C655B385D3B');
INSERT INTO "sources" VALUES('d74ff0ee8da3b9806b18c877dbf29bbde50b5bd8e4dad7a3a725000feb82e8f1',X'70617373');
INSERT INTO "sources" VALUES('aeeda31db0ada43d344c849934a908dd3335b9fdca46bfc3e285e7a7cce2dfe0',X'77616974696E67203D2054727565');
CREATE TABLE studies (
	id TEXT NOT NULL,
	problem_id TEXT NOT NULL,
	submitter TEXT NOT NULL,
	hosted BOOLEAN NOT NULL,
	stop_requested BOOLEAN NOT NULL,
	created_at DOUBLE NOT NULL,
	seen_at DOUBLE NOT NULL,
	settings TEXT NOT NULL,
	progress TEXT NOT NULL,
	CONSTRAINT pk_studies PRIMARY KEY (id),
	CONSTRAINT fk_studies_problem_id FOREIGN KEY(problem_id) REFERENCES problems (id)
);
CREATE TABLE techniques (
	attempt TEXT NOT NULL,
	tag TEXT NOT NULL,
	value TEXT,
	line INTEGER NOT NULL,
	text TEXT NOT NULL,
	CONSTRAINT pk_techniques PRIMARY KEY (attempt, tag),
	CONSTRAINT fk_techniques_attempt FOREIGN KEY(attempt) REFERENCES attempts (id) ON DELETE CASCADE
);
INSERT INTO "techniques" VALUES('1map2by5911rbfz8','shared-memory',NULL,1,'__shared__ float tile[8];');
INSERT INTO "techniques" VALUES('1map2by6p8vwe9my','shared-memory',NULL,1,'__shared__ float tile[8];');
CREATE TABLE tokens (
	name TEXT NOT NULL,
	role TEXT NOT NULL,
	digest TEXT NOT NULL,
	created_at DOUBLE NOT NULL,
	revoked_at DOUBLE,
	CONSTRAINT pk_tokens PRIMARY KEY (name),
	CONSTRAINT uq_tokens_digest UNIQUE (digest)
);
INSERT INTO "tokens" VALUES('ci','read','f2bc423a9a5c0c40a65bb65eb925cd8516e1b19333147389548ff322672a31d3',1.79818449958272981643e+09,NULL);
CREATE TABLE verdicts (
	attempt TEXT NOT NULL,
	verdict TEXT NOT NULL,
	CONSTRAINT pk_verdicts PRIMARY KEY (attempt),
	CONSTRAINT fk_verdicts_attempt FOREIGN KEY(attempt) REFERENCES attempts (id) ON DELETE CASCADE
);
INSERT INTO "verdicts" VALUES('1map2by5911rbfz8','{"status":"correct","code":null,"feedback":"Correct.","warnings":[],"speedup":{"eager":{"ratio":3.0,"low":2.94,"high":3.06}},"time_us":10.0,"cases":[],"custom_share":null,"checked_inputs":[],"errors":[],"diagnostics":[],"draws":null,"builds":[],"output":"","seed":1,"options":null,"environment":{"device":"cuda:0","hardware":"NVIDIA H100 80GB","arch":null,"memory_bytes":null,"cores":null,"bandwidth_gbps":null,"clock_mhz":null,"software":{},"isolation":[]},"seconds":{},"checker_version":1}');
INSERT INTO "verdicts" VALUES('1map2by6p8vwe9my','{"status":"correct","code":null,"feedback":"Correct.","warnings":[],"speedup":{"eager":{"ratio":3.0,"low":2.94,"high":3.06}},"time_us":10.0,"cases":[],"custom_share":null,"checked_inputs":[],"errors":[],"diagnostics":[],"draws":null,"builds":[],"output":"","seed":1,"options":null,"environment":{"device":"cuda:0","hardware":"NVIDIA H100 80GB","arch":null,"memory_bytes":null,"cores":null,"bandwidth_gbps":null,"clock_mhz":null,"software":{},"isolation":[]},"seconds":{},"checker_version":1}');
INSERT INTO "verdicts" VALUES('1map2byara8x1qht','{"status":"incorrect","code":"mismatch","feedback":"Wrong.","warnings":[],"speedup":null,"time_us":null,"cases":[],"custom_share":null,"checked_inputs":[],"errors":[],"diagnostics":[],"draws":null,"builds":[],"output":"","seed":null,"options":null,"environment":null,"seconds":{},"checker_version":1}');
CREATE TABLE workers (
	id TEXT NOT NULL,
	pool TEXT NOT NULL,
	seen_at DOUBLE NOT NULL,
	devices TEXT NOT NULL,
	CONSTRAINT pk_workers PRIMARY KEY (id)
);
CREATE INDEX ix_boards_problem_digest ON boards (problem_digest);
CREATE INDEX ix_idempotency_keys_target ON idempotency_keys (target);
CREATE INDEX ix_jobs_pool ON jobs (pool, lane, state, rank, turn, id);
CREATE INDEX ix_jobs_state ON jobs (state, id);
CREATE INDEX ix_jobs_submitter ON jobs (submitter, lane, rank, turn);
CREATE INDEX ix_audits_problem_digest ON audits (problem_digest);
CREATE INDEX ix_runs_finished_at ON runs (finished_at);
CREATE INDEX ix_runs_study ON runs (study) WHERE study IS NOT NULL;
CREATE INDEX ix_attempts_batch ON attempts (batch, id) WHERE batch IS NOT NULL;
CREATE INDEX ix_attempts_board ON attempts (board, low) WHERE board IS NOT NULL;
CREATE INDEX ix_attempts_id ON attempts (id) WHERE finished_at IS NOT NULL;
CREATE INDEX ix_attempts_digest ON attempts (digest, id);
CREATE INDEX ix_attempts_hardware ON attempts (hardware, id) WHERE hardware IS NOT NULL;
CREATE INDEX ix_attempts_parent ON attempts (parent, id) WHERE parent IS NOT NULL;
CREATE INDEX ix_attempts_problem ON attempts (problem, id);
CREATE INDEX ix_attempts_problem_id ON attempts (problem_id, id);
CREATE INDEX ix_attempts_run ON attempts (run, id) WHERE run IS NOT NULL;
CREATE INDEX ix_attempts_status ON attempts (status, id) WHERE status IS NOT NULL;
CREATE INDEX ix_attempts_submitter ON attempts (submitter, id);
CREATE INDEX ix_attempts_verifies ON attempts (verifies, id) WHERE verifies IS NOT NULL;
CREATE INDEX ix_labels_key ON labels ("key", value, attempt);
CREATE INDEX ix_proposals_attempt ON proposals (attempt) WHERE attempt IS NOT NULL;
CREATE INDEX ix_techniques_tag ON techniques (tag, attempt);
CREATE INDEX ix_jobs_fingerprint ON jobs (fingerprint, state);
CREATE INDEX ix_problem_blobs_blob ON problem_blobs (blob);
CREATE INDEX ix_problems_digest ON problems (digest);
COMMIT;
