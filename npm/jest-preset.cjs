// For a configuration in JSON, which cannot call withFlowsim: "preset": "bullmq-flowsim".
module.exports = require('./jest.cjs').withFlowsim();
